//! The structure of a stored type. `design/formats.md` gives its stored form.

mod difference;
mod display;
#[cfg(feature = "json")]
mod json;

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The structure of a type as serde sees it.
///
/// The names of fields and variants count. The names of types and modules do not, and neither do
/// wrappers that add no bytes, such as `Box` or a newtype.
///
/// ```
/// use tidelog::codec::Codec;
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Order {
///     user: String,
///     amounts: Vec<u64>,
/// }
///
/// assert_eq!(Order::schema()?.to_string(), "{user: string, amounts: [u64]}");
/// # Ok::<(), tidelog::Error>(())
/// ```
///
/// One thing stays unseen, and is shown as `?`: the elements of a tuple that follow a validating
/// type which accepts none of a fixed set of samples (small numbers, UUIDs, URLs, dates and the
/// like). A change to those goes unnoticed. Named fields have no such limit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Node>")]
pub struct Schema(Vec<Node>);

/// One type in a schema, whose first node is the whole. Parts are indexes, so that types can
/// recurse while decoding does not.
///
/// The order of variants here and in [`Scalar`] is the stored format: only append.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Node {
    Scalar(Scalar),
    Option(usize),
    List(usize),
    Map(usize, usize),
    Tuple(Vec<usize>),
    Struct(Vec<Member>),
    Enum(Vec<Member>),
    Custom(String),
    Opaque,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Scalar {
    Unit,
    Bool,
    U8,
    U16,
    U32,
    U64,
    U128,
    I8,
    I16,
    I32,
    I64,
    I128,
    F32,
    F64,
    Char,
    String,
    Bytes,
}

/// A field or a variant.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Member {
    /// Its name and its aliases.
    pub names: Vec<String>,
    pub node: usize,
}

impl Node {
    fn parts_mut(&mut self) -> Vec<&mut usize> {
        match self {
            Self::Scalar(_) | Self::Custom(_) | Self::Opaque => Vec::new(),
            Self::Option(part) | Self::List(part) => vec![part],
            Self::Map(key, value) => vec![key, value],
            Self::Tuple(parts) => parts.iter_mut().collect(),
            Self::Struct(members) | Self::Enum(members) => {
                members.iter_mut().map(|member| &mut member.node).collect()
            }
        }
    }

    fn renumbered(&self, mut number: impl FnMut(usize) -> usize) -> Self {
        let mut node = self.clone();
        for part in node.parts_mut() {
            *part = number(*part);
        }
        node
    }
}

impl Schema {
    /// The schema of a codec of your own. Equal names mean the same encoding, so change the name
    /// when the encoding changes.
    pub fn custom(name: &str) -> Self {
        Self(vec![Node::Custom(name.to_owned())])
    }

    /// Refuses a key type whose equal values may have different bytes.
    pub(crate) fn check_key(&self) -> Result<()> {
        if self.0.iter().any(|node| matches!(node, Node::Map(..))) {
            return Err(Error::invalid(format_args!(
                "the key type {self} contains a map, whose order may differ between equal keys: \
                 use a sorted list of pairs"
            )));
        }
        Ok(())
    }

    /// Merges nodes of equal structure and numbers them breadth first from `root`, so that the
    /// result does not show which parts were one Rust type.
    pub(super) fn canonical(nodes: &[Node], root: usize) -> Self {
        // Start with all in one class, and split classes until their parts agree.
        let mut class = vec![0; nodes.len()];
        loop {
            let mut classes = HashMap::new();
            let split = nodes.iter().map(|node| {
                let next = classes.len();
                *classes.entry(node.renumbered(|part| class[part])).or_insert(next)
            });
            let split: Vec<_> = split.collect();
            if split == class {
                break;
            }
            class = split;
        }

        let mut numbers = HashMap::from([(class[root], 0)]);
        let mut order = vec![root];
        let mut merged = Vec::new();
        while let Some(&next) = order.get(merged.len()) {
            merged.push(nodes[next].renumbered(|part| {
                *numbers.entry(class[part]).or_insert_with(|| {
                    order.push(part);
                    order.len() - 1
                })
            }));
        }
        Self(merged)
    }
}

/// Checked once, when a schema is decoded, so that all else can index freely.
#[doc(hidden)]
impl TryFrom<Vec<Node>> for Schema {
    type Error = &'static str;

    fn try_from(mut nodes: Vec<Node>) -> Result<Self, Self::Error> {
        let len = nodes.len();
        if len == 0 || nodes.iter_mut().flat_map(Node::parts_mut).any(|part| *part >= len) {
            return Err("a schema refers to a node that it does not have");
        }
        Ok(Self(nodes))
    }
}
