//! Every decoder of stored bytes, for the fuzzer in `fuzz/` and for the property tests below.
//!
//! Each function takes any bytes. It panics if a decoder does, or if what was decoded does not
//! come back the same from being encoded again.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::codec::{Codec, Schema};
use crate::format::{
    Claim, DiscardedFiles, Enveloped, Extent, Header, Manifest, Object, OutputOwner, Savepoint,
    Start, TableMetadata, decompress_frame, record,
};
use crate::lsm::table::{FilterKey, Index, may_contain, verify_table};

/// An object as it is downloaded, and an extent whose checksum has passed.
pub fn envelopes(bytes: &[u8]) {
    stable::<Claim>(bytes);
    stable::<Start>(bytes);
    stable::<Header>(bytes);
    stable::<Manifest>(bytes);
    stable::<Savepoint>(bytes);
    stable::<OutputOwner>(bytes);
    stable::<DiscardedFiles>(bytes);
    if let Some((raw_len, stored)) = bytes.split_first_chunk() {
        let raw_len = u16::from_le_bytes(*raw_len).into();
        if let Ok(raw) = (Extent { offset: 0, len: 0, raw_len, checksum: 0 }).decompress(stored) {
            assert_eq!(raw.len(), raw_len as usize);
        }
    }
}

/// The content of an envelope, behind a valid checksum. The first byte picks its kind.
pub fn structures(bytes: &[u8]) {
    fn wrapped<T: Enveloped>(raw: &[u8]) {
        (1..=2).for_each(|version| stable::<T>(&T::envelop(version, raw).unwrap()));
    }
    let Some((kind, raw)) = bytes.split_first() else { return };
    match kind % 7 {
        0 => wrapped::<Claim>(raw),
        1 => wrapped::<Start>(raw),
        2 => wrapped::<Header>(raw),
        3 => wrapped::<Manifest>(raw),
        4 => wrapped::<OutputOwner>(raw),
        5 => wrapped::<DiscardedFiles>(raw),
        _ => wrapped::<Savepoint>(raw),
    }
}

fn stable<T: Enveloped>(bytes: &[u8]) {
    if let Ok(decoded) = T::decode(bytes) {
        let encoded = Enveloped::encode(&decoded).unwrap();
        assert_eq!(
            Enveloped::encode(&<T as Enveloped>::decode(&encoded).unwrap()).unwrap(),
            encoded
        );
    }
}

/// The content of a frame or a block.
pub fn records(bytes: &[u8]) {
    let mut again = Vec::new();
    for change in record::iter(bytes) {
        let (collection, name) = record::split_key(change.key());
        assert_eq!([collection, name].concat(), change.key());
        record::push(&mut again, &[], change);
    }
    assert!(record::iter(&again).eq(record::iter(bytes)));
    if record::check(bytes).is_ok() {
        assert!(record::check(&again).is_ok());
        assert!(crate::format::sort::sort_changes(bytes).is_sorted_by_key(|change| change.key()));
    }
}

/// A table's index, filter and block, each behind a valid checksum.
pub fn tables(bytes: &[u8]) {
    let _ = may_contain(bytes, FilterKey::of_collection(bytes));
    let _ = decompress_frame(bytes, &mut Vec::new());
    if let Ok(index) = Index::parse(bytes) {
        assert!(index.seek(&bytes[..bytes.len().min(7)]) <= index.blocks().count());
    }
    if let Ok((metadata, table)) = postcard::take_from_bytes::<TableMetadata>(bytes) {
        let _ =
            verify_table(&TableMetadata { checksum: crc32fast::hash(table), ..metadata }, table);
    }
}

/// A path from a listing.
pub fn names(bytes: &[u8]) {
    let path = String::from_utf8_lossy(bytes);
    if let Some(object) = Object::parse(&path) {
        assert_eq!(object.to_string(), path);
    }
}

/// A schema, and then a value that is read by it alone.
pub fn schemas(bytes: &[u8]) {
    let Ok((schema, _value)) = postcard::take_from_bytes::<Schema>(bytes) else { return };
    assert!(!schema.to_string().is_empty());
    let _ = (schema.check_key(), schema.difference(&schema));
    if let Ok((other, _)) = postcard::take_from_bytes::<Schema>(_value) {
        let _ = schema.difference(&other);
    }
    #[cfg(feature = "json")]
    let _ = schema.to_json(_value);
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Sample {
    Unit,
    Numbers(u8, i16, u64, i128, bool, char),
    Text { name: String, bytes: Vec<u8>, next: Option<Box<Sample>> },
    List(Vec<Sample>),
    Map(BTreeMap<String, Sample>),
    Empties(Vec<()>),
}

/// A value that is read as a Rust type.
pub fn values(bytes: &[u8]) {
    if let Ok(value) = Sample::decode(bytes) {
        let mut encoded = Vec::new();
        value.encode(&mut encoded).unwrap();
        assert_eq!(Sample::decode(&encoded).unwrap(), value);
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// Mostly small bytes, which are valid tags and lengths, so that decoders get far.
    fn bytes() -> impl Strategy<Value = Vec<u8>> {
        let byte = prop_oneof![6 => 0..3u8, 3 => 0..20u8, 1 => any::<u8>()];
        prop_oneof![vec(byte.clone(), 0..12), vec(byte, 0..200), vec(any::<u8>(), 0..200)]
    }

    proptest! {
        #![proptest_config(Config {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn no_bytes_upset_a_decoder(bytes in bytes()) {
            for decoder in [envelopes, structures, records, tables, names, schemas, values] {
                decoder(&bytes);
            }
            envelopes(&[b"TDLG\x01\x00", &bytes[..]].concat());
        }

        #[test]
        fn no_path_upsets_the_parser(
            directory in prop_oneof![Just("generations"), Just("starts"), Just("log"), Just("snapshots")],
            pieces in vec(
                proptest::sample::select(&[
                    "/", "/0", "/00000001", "/00000001-000000000000000a/0", "/000000000007", "-", ".",
                    ".0", ".manifest", "+1", "99999999999999999999", "é",
                ][..]),
                0..5,
            ),
        ) {
            names(format!("{directory}{}", pieces.concat()).as_bytes());
        }
    }
}
