//! Values read by their schema alone.

use serde_json::{Value, json};

use super::*;
use crate::codec::Schema;

fn dumped<T: Codec>(value: T) -> Value {
    T::schema().unwrap().to_json(&bytes(&value)).unwrap()
}

#[test]
fn plain_values_read_as_in_serde_json() {
    let nested = Order { note: Some(Box::new(order())), ..order() };
    let expected: Value = serde_json::from_str(&serde_json::to_string(&nested).unwrap()).unwrap();
    assert_eq!(dumped(nested), expected);
}

#[test]
fn values_that_json_lacks() {
    assert_eq!(dumped((7u128, 1u128 << 64, -7i128)), json!([7, "18446744073709551616", -7]));
    assert_eq!(dumped((f64::NAN, f32::NEG_INFINITY)), json!(["NaN", "-inf"]));
    assert_eq!(dumped(BTreeMap::from([((1u8, 2u8), true)])), json!([[[1, 2], true]]));
    assert_eq!(dumped(vec![0u8, 255]), json!("00ff"));
    assert_eq!(
        dumped(((Sku("SKU-1".into()), 10u8), Sku("SKU-".into()))),
        json!([["SKU-1", "0a04534b552d"], null])
    );
    assert_eq!(Schema::custom("mine").to_json(&[1, 171]).unwrap(), json!("01ab"));
}

#[test]
fn depth_and_size_are_bounded() {
    let contains_itself = Schema::decode(b"\x01\x04\x02\x00\x00").unwrap();
    assert_says(contains_itself.to_json(&[]).unwrap_err(), "levels deep");
    assert_says(Order::schema().unwrap().to_json(&[0, 0, 0, 1].repeat(999)).unwrap_err(), "deep");
    let empties = bytes(&vec![vec![(); 60_000]; 10]);
    assert_says(<Vec<Vec<()>>>::schema().unwrap().to_json(&empties).unwrap_err(), "far larger");
}
