use std::time::Duration;

use serde_json::{Value, json};
use tidelog::{ByteSize, ErrorKind, Job, Options, block_on};

fn load(options: Value) -> Result<Options, String> {
    serde_json::from_value(options).map_err(|cause| cause.to_string())
}

#[test]
fn missing_keys_keep_their_defaults() {
    let mut expected = Options::default();
    assert_eq!(load(json!({})).unwrap(), expected);
    expected.memory = ByteSize::mib(64);
    expected.materialize_interval = Some(Duration::from_secs(90));
    let loaded = load(json!({"memory": "64MiB", "materialize_interval": "1m 30s"})).unwrap();
    assert_eq!(loaded, expected);
    expected.max_log_bytes = tidelog::ByteSize(1_000_000_007);
    assert_eq!(load(serde_json::to_value(&expected).unwrap()).unwrap(), expected);
}

#[test]
fn unknown_keys_and_bad_values_are_refused() {
    assert!(load(json!({"max_restor": "5s"})).unwrap_err().contains("unknown field `max_restor`"));
    assert!(load(json!({"max_restore": "soon"})).unwrap_err().contains("expected a duration"));

    let directory = tempfile::tempdir().unwrap();
    let builder =
        Job::builder(directory.path()).options(load(json!({"max_restore": "0s"})).unwrap());
    let refusal = block_on(builder.open()).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Invalid);
    assert!(refusal.to_string().contains("max_restore"), "{refusal}");
}

#[test]
fn the_manual_has_every_option() {
    let options = serde_json::to_value(Options::default()).unwrap();
    for name in options.as_object().unwrap().keys() {
        assert!(include_str!("../../docs/options.md").contains(&format!("| `{name}` |")), "{name}");
    }
}
