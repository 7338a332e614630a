//! Reading stored bytes without their Rust type.

use std::fmt::Display;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Member, Node, Scalar, Schema};
use crate::codec::wire::{self, Failure, Reader};

type Result<T> = std::result::Result<T, Failure>;

/// Values and field names take no input, so the output has a bound of its own: this many values and
/// bytes of names, and more for each byte of input.
const BASE_BUDGET: usize = 1 << 18;
const BUDGET_PER_BYTE: usize = 256;

impl Schema {
    /// Decodes `bytes` by this schema alone.
    ///
    /// The result is what `serde_json` would give, except where JSON has no such value:
    ///
    /// | Stored | JSON |
    /// |---|---|
    /// | bytes, a custom codec | a hex string |
    /// | an integer beyond 64 bits, NaN, infinity | a string |
    /// | a map whose keys are not strings | a list of `[key, value]` |
    /// | a part that the schema does not show | all remaining bytes in hex, and later parts `null` |
    pub fn to_json(&self, bytes: &[u8]) -> crate::Result<Value> {
        let budget = bytes.len().saturating_mul(BUDGET_PER_BYTE).saturating_add(BASE_BUDGET);
        let mut decoder = Decoder { nodes: &self.0, rest: bytes, budget, lost: false };
        let value = decoder.value(0, 0).map_err(Failure::undecodable)?;
        wire::expect_end(decoder.rest).map_err(Failure::undecodable)?;
        Ok(value)
    }
}

struct Decoder<'a> {
    nodes: &'a [Node],
    rest: &'a [u8],
    budget: usize,
    /// A part of unknown size has taken the rest of the input.
    lost: bool,
}

impl<'a> Decoder<'a> {
    fn value(&mut self, id: usize, depth: usize) -> Result<Value> {
        self.spend(1)?;
        if self.lost {
            return Ok(Value::Null);
        }
        match &self.nodes[id] {
            Node::Scalar(scalar) => self.scalar(*scalar),
            Node::Option(part) => match self.take()? {
                true => self.part(*part, depth),
                false => Ok(Value::Null),
            },
            Node::List(part) => self.repeat(|this| this.part(*part, depth)).map(Value::Array),
            Node::Map(key, value) => self.map(*key, *value, depth),
            Node::Tuple(parts) => parts.iter().map(|part| self.part(*part, depth)).collect(),
            Node::Struct(fields) => self.object(fields, depth),
            Node::Enum(variants) => self.variant(variants, depth),
            Node::Custom(_) | Node::Opaque => {
                self.lost = true;
                Ok(hex::encode(std::mem::take(&mut self.rest)).into())
            }
        }
    }

    fn part(&mut self, id: usize, depth: usize) -> Result<Value> {
        self.value(id, wire::deeper(depth)?)
    }

    fn repeat<T>(&mut self, mut element: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let len = Reader::new(&mut self.rest).length()?;
        let mut elements = Vec::new();
        while elements.len() < len && !self.lost {
            elements.push(element(self)?);
        }
        Ok(elements)
    }

    fn map(&mut self, key: usize, value: usize, depth: usize) -> Result<Value> {
        if self.nodes[key] == Node::Scalar(Scalar::String) {
            let entries = self.repeat(|this| Ok((this.take::<&str>()?, this.part(value, depth)?)));
            return entries.map(Value::from_iter);
        }
        self.repeat(|this| Ok(vec![this.part(key, depth)?, this.part(value, depth)?].into()))
            .map(Value::Array)
    }

    fn object(&mut self, members: &[Member], depth: usize) -> Result<Value> {
        let mut object = Map::new();
        for member in members {
            object.insert(self.name(member)?, self.part(member.node, depth)?);
        }
        Ok(object.into())
    }

    fn variant(&mut self, variants: &[Member], depth: usize) -> Result<Value> {
        let index: usize = self.take()?;
        let Some(variant) = variants.get(index) else {
            return Err(Failure::new(format_args!("its enum has no variant {index}")));
        };
        match self.nodes[variant.node] {
            Node::Scalar(Scalar::Unit) => self.name(variant).map(Value::String),
            _ => self.object(std::slice::from_ref(variant), depth),
        }
    }

    fn scalar(&mut self, scalar: Scalar) -> Result<Value> {
        match scalar {
            Scalar::Unit => Ok(Value::Null),
            Scalar::Bool => self.plain::<bool>(),
            Scalar::U8 => self.plain::<u8>(),
            Scalar::U16 => self.plain::<u16>(),
            Scalar::U32 => self.plain::<u32>(),
            Scalar::U64 => self.plain::<u64>(),
            Scalar::I8 => self.plain::<i8>(),
            Scalar::I16 => self.plain::<i16>(),
            Scalar::I32 => self.plain::<i32>(),
            Scalar::I64 => self.plain::<i64>(),
            Scalar::String => self.plain::<&str>(),
            Scalar::U128 => self.take().map(|n: u128| number(serde_json::Number::from_u128(n), n)),
            Scalar::I128 => self.take().map(|n: i128| number(serde_json::Number::from_i128(n), n)),
            // Through its shortest digits, or 0.1 would read 0.10000000149011612.
            Scalar::F32 => {
                self.take().map(|n: f32| float(n.to_string().parse().unwrap_or(n.into())))
            }
            Scalar::F64 => self.take().map(float),
            Scalar::Char => self.take().map(|c: char| c.to_string().into()),
            Scalar::Bytes => self.take().map(|bytes: &[u8]| hex::encode(bytes).into()),
        }
    }

    fn plain<T: Deserialize<'a> + Into<Value>>(&mut self) -> Result<Value> {
        self.take().map(T::into)
    }

    fn take<T: Deserialize<'a>>(&mut self) -> Result<T> {
        Reader::new(&mut self.rest).scalar()
    }

    fn name(&mut self, member: &Member) -> Result<String> {
        let name = member.names.first().cloned().unwrap_or_default();
        self.spend(name.len())?;
        Ok(name)
    }

    fn spend(&mut self, cost: usize) -> Result<()> {
        let left = self.budget.checked_sub(cost);
        self.budget = left.ok_or_else(|| Failure::new("its JSON is far larger than its bytes"))?;
        Ok(())
    }
}

fn float(value: f64) -> Value {
    number(serde_json::Number::from_f64(value), value)
}

fn number(exact: Option<serde_json::Number>, text: impl Display) -> Value {
    exact.map_or_else(|| text.to_string().into(), Value::Number)
}
