//! What the manual promises of requests, bytes and refusals, counted at the store.

mod checkpoints;
mod starting;
mod traffic;
mod upload_schedule;
