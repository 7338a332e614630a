//! Ordinary mistakes, deployments and storage errors, none of which may give a wrong result or a loss.

#[expect(dead_code, reason = "it serves the tests of the command too")]
#[path = "../cli/site.rs"]
mod cli;
#[expect(dead_code, reason = "it serves the tests of the timely adapter too")]
#[path = "../timely/support.rs"]
mod dataflow;
mod faulty_store;
mod mock_s3;
mod support;

mod deployments;
mod event_time;
mod keys;
mod leaks;
mod output;
mod ownership;
mod processing_time;
mod remedies;
mod storage_errors;
