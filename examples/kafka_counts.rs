//! From Kafka to Kafka, exactly once: for each record, its key and how often that has been seen.
//!
//!     cargo run --features kafka --example kafka_counts -- \
//!         localhost:9092/words localhost:9092/counts checkpoints 2
//!
//! Kill it at any moment, and start it again with any number of workers.

use std::error::Error;
use std::time::Duration;

use tidelog::Job;
use tidelog::kafka::rdkafka::ClientConfig;
use tidelog::kafka::{Consumed, KafkaSink, KafkaSource, Record};
use tidelog::timely::{Runner, Stateful, ToSink};

fn main() -> Result<(), Box<dyn Error>> {
    run(&Vec::from_iter(std::env::args().skip(1)))
}

pub(crate) fn run(args: &[String]) -> Result<(), Box<dyn Error>> {
    let [input, output, checkpoints, workers] = args else {
        return Err("usage: kafka_counts BROKERS/TOPIC BROKERS/TOPIC CHECKPOINTS WORKERS".into());
    };
    let ((mut from, input), (to, output)) = (topic(input)?, topic(output)?);
    from.set("group.id", format!("{input}-counts"));

    let runner = Runner::new(Job::builder(checkpoints.as_str())).workers(workers.parse()?);
    runner.interval(Duration::from_millis(100)).run(|flow| {
        flow.source("input", KafkaSource::new(&from, input))?
            .keyed_unary(
                flow,
                "counts",
                |read: &Consumed| &read.record.key,
                |states| states.value::<u64>("count"),
                |count, reads, cx| {
                    for Consumed { record: Record { key, .. }, .. } in reads {
                        let seen = count.update(&mut cx.state.key(&key), |n| n.unwrap_or(0) + 1)?;
                        cx.output.push(Record::new(key.unwrap_or_default(), seen.to_string()));
                    }
                    Ok(())
                },
            )?
            .to_sink(flow, "output", KafkaSink::new(&to, output, format!("{output}-writer")))
    })?;
    Ok(())
}

fn topic(argument: &str) -> Result<(ClientConfig, &str), String> {
    let (brokers, topic) = argument.split_once('/').ok_or(format!("{argument} has no /TOPIC"))?;
    Ok((ClientConfig::new().set("bootstrap.servers", brokers).clone(), topic))
}
