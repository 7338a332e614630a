//! Damaged bytes, and values beyond the limits.

use super::*;
use crate::ErrorKind;
use crate::codec::Schema;
use crate::codec::wire::{MAX_DEPTH, MAX_EMPTY_ELEMENTS};

#[test]
fn errors_name_the_cause() {
    let error = u8::decode(&[1, 2, 3]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Damaged);
    assert_says(error, "2 bytes are left over");
    assert_says(Sku::decode(b"\x01x").unwrap_err(), "not a SKU");
    let whole = bytes(&order());
    assert!((0..whole.len()).all(|len| Order::decode(&whole[..len]).is_err()));
}

#[test]
fn what_is_too_deep_to_read_is_not_written() {
    // A link is two levels, and the last one is one.
    let chain = |links| (1..links).fold(Chain(None), |rest, _| Chain(Some(Box::new(rest))));
    let longest = chain(MAX_DEPTH / 2);
    assert_eq!(Chain::decode(&bytes(&longest)).unwrap(), longest);
    assert_says(chain(MAX_DEPTH / 2 + 1).encode(&mut Vec::new()).unwrap_err(), "levels deep");
    assert_says(Chain::decode(&vec![1; 1 << 20]).unwrap_err(), "levels deep");
    assert_says(Order::decode(&[0, 0, 0, 1].repeat(1 << 18)).unwrap_err(), "levels deep");
}

#[test]
fn lengths_are_checked() {
    let huge = bytes(&u64::MAX);
    assert!(Vec::<Box<()>>::decode(&huge).is_err());
    assert!(BTreeMap::<(), ()>::decode(&huge).is_err());
    assert!(String::decode(&huge).is_err());
    for fits in [bytes(&vec![(); MAX_EMPTY_ELEMENTS]), bytes(&0u8)] {
        Vec::<()>::decode(&fits).unwrap();
    }
    assert!(vec![(); MAX_EMPTY_ELEMENTS + 1].encode(&mut Vec::new()).is_err());
    let long = vec![true; MAX_EMPTY_ELEMENTS + 1];
    assert_eq!(Vec::<bool>::decode(&bytes(&long)).unwrap(), long);
}

#[test]
fn a_schema_with_a_dangling_part_does_not_decode() {
    assert_says(Schema::decode(b"\x00").unwrap_err(), "does not have");
    assert_says(Schema::decode(b"\x01\x01\x01").unwrap_err(), "does not have");
}

/// Random bytes, or `valid` with a few changed. Small ones get furthest.
fn damaged(random: &mut fastrand::Rng, valid: &[u8]) -> Vec<u8> {
    let byte =
        |random: &mut fastrand::Rng| if random.bool() { random.u8(..9) } else { random.u8(..) };
    if random.bool() {
        return (0..random.usize(..24)).map(|_| byte(random)).collect();
    }
    let mut bytes = valid.to_vec();
    for _ in 0..random.usize(1..3) {
        bytes[random.usize(..valid.len())] = byte(random);
    }
    bytes
}

#[test]
fn arbitrary_bytes_decode_as_in_postcard_or_fail() {
    let mut random = fastrand::Rng::with_seed(1);
    let valid = bytes(&order());
    let mut decoded = 0;
    for _ in 0..20_000 {
        let input = damaged(&mut random, &valid);
        let expected = postcard::take_from_bytes::<Order>(&input).ok();
        let expected = expected.filter(|(_, rest)| rest.is_empty()).map(|(order, _)| bytes(&order));
        assert_eq!(Order::decode(&input).ok().map(|order| bytes(&order)), expected, "{input:?}");
        decoded += usize::from(expected.is_some());
    }
    assert!(decoded > 1000, "only {decoded} inputs were values");
}

#[test]
fn arbitrary_schemas_can_be_used() {
    let mut random = fastrand::Rng::with_seed(2);
    let real = Order::schema().unwrap();
    let valid = bytes(&real);
    let mut decoded = 0;
    for _ in 0..10_000 {
        let Ok(schema) = Schema::decode(&damaged(&mut random, &valid)) else { continue };
        decoded += 1;
        assert!(!schema.to_string().contains('\n'));
        assert_eq!(schema.difference(&schema), None);
        if real.difference(&schema).is_some() {
            assert!(schema.difference(&real).is_some());
        }
        #[cfg(feature = "json")]
        {
            let input = damaged(&mut random, &bytes(&order()));
            assert_eq!(real.to_json(&input).is_ok(), Order::decode(&input).is_ok());
            if let Err(error) = schema.to_json(&input) {
                assert_eq!(error.kind(), ErrorKind::Damaged);
            }
        }
    }
    assert!(decoded > 500, "only {decoded} inputs were schemas");
}
