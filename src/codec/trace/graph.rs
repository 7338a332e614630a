//! What is known so far of a type and the types that it is made of.

use std::any::TypeId;
use std::collections::{HashMap, HashSet};

use crate::codec::schema::{Member, Node, Scalar, Schema};

pub type Names = &'static [&'static str];

/// A part's position: the type that holds it, and its index there.
pub type Slot = (usize, usize);

/// What a type asks of a deserializer. Each field and variant has its name and its aliases.
#[derive(Default, PartialEq)]
pub enum Shape {
    #[default]
    Unknown,
    Scalar(Scalar),
    Newtype,
    Option,
    List,
    Map,
    Tuple(usize),
    Struct {
        fields: Vec<Names>,
        /// Whether a field can be asked for without those before it.
        by_name: bool,
    },
    Enum(Vec<Names>),
}

#[derive(Default)]
pub struct Type {
    pub shape: Shape,
    /// For a scalar or a list, the name of the Rust type that its visitor builds.
    pub visited_type: &'static str,
    /// `None` for a part that no run has reached.
    pub parts: Vec<Option<usize>>,
    /// Where it was first met.
    pub within: Option<Slot>,
    /// Encoded values that it accepts.
    pub samples: Vec<Vec<u8>>,
    pub offered: HashSet<Vec<u8>>,
}

impl Type {
    pub fn set_shape(&mut self, shape: Shape) {
        let parts = match &shape {
            Shape::Unknown | Shape::Scalar(_) => 0,
            Shape::Newtype | Shape::Option | Shape::List => 1,
            Shape::Map => 2,
            Shape::Tuple(len) => *len,
            Shape::Struct { fields: members, .. } | Shape::Enum(members) => members.len(),
        };
        self.parts = vec![None; parts];
        self.shape = shape;
    }
}

/// Types by their Rust identity, which tells `Wrapper<A>` from `Wrapper<B>` and closes recursion.
/// The first is the whole.
pub struct Graph {
    pub types: Vec<Type>,
    ids: HashMap<(TypeId, Option<Slot>), usize>,
}

impl Graph {
    pub fn new() -> Self {
        Self { types: vec![Type::default()], ids: HashMap::new() }
    }

    /// Records that the seed `S` reads the part at `slot`, if there is such a slot.
    pub fn link<S>(&mut self, slot: Slot) -> Option<usize> {
        let (outer, index) = slot;
        if let Some(known) = *self.types[outer].parts.get(index)? {
            return Some(known);
        }
        // A hand-written enum may use one visitor for variants of different shapes.
        let variant = matches!(self.types[outer].shape, Shape::Enum(_)).then_some(slot);
        let id = *self.ids.entry((typeid::of::<S>(), variant)).or_insert_with(|| {
            self.types.push(Type { within: Some(slot), ..Type::default() });
            self.types.len() - 1
        });
        self.types[outer].parts[index] = Some(id);
        Some(id)
    }

    /// Grows with every link and every first sample.
    pub fn progress(&self) -> usize {
        let known = |this: &Type| this.parts.iter().flatten().count() + this.samples.len().min(1);
        self.types.iter().map(known).sum()
    }

    /// The slots around a type, from the innermost out.
    pub fn enclosing(&self, id: usize) -> impl Iterator<Item = Slot> {
        std::iter::successors(self.types[id].within, |&(outer, _)| self.types[outer].within)
    }

    /// The parts to take to get from the whole to a type.
    pub fn path(&self, id: usize) -> Vec<usize> {
        let mut path: Vec<_> = self.enclosing(id).map(|(_, index)| index).collect();
        path.reverse();
        path
    }

    /// Where a type is, as the subject of a sentence.
    pub fn place(&self, id: usize) -> String {
        let step = |(outer, index): Slot| match &self.types[outer].shape {
            Shape::Struct { fields: members, .. } | Shape::Enum(members) => {
                Some(format!(".{}", members[index].join("|")))
            }
            Shape::Tuple(_) => Some(format!(".{index}")),
            _ => None,
        };
        let path = self.enclosing(id).filter_map(step).fold(String::new(), |path, s| s + &path);
        if path.is_empty() { "it".into() } else { format!("`{path}`") }
    }

    pub fn schema(&self) -> Schema {
        let mut nodes: Vec<_> = self.types.iter().map(|this| self.node(this)).collect();
        nodes.push(Node::Opaque);
        Schema::canonical(&nodes, self.unwrapped(Some(0)))
    }

    fn node(&self, this: &Type) -> Node {
        let part = |index: usize| self.unwrapped(this.parts[index]);
        let members = |members: &[Names]| {
            let member = |(index, names): (usize, &Names)| Member {
                names: names.iter().map(|name| name.to_string()).collect(),
                node: part(index),
            };
            members.iter().enumerate().map(member).collect()
        };
        let is_byte =
            |id| self.types.get(id).is_some_and(|t: &Type| t.shape == Shape::Scalar(Scalar::U8));
        match &this.shape {
            Shape::Unknown | Shape::Newtype => Node::Opaque,
            Shape::Scalar(scalar) => Node::Scalar(*scalar),
            Shape::Option => Node::Option(part(0)),
            Shape::List if is_byte(part(0)) => Node::Scalar(Scalar::Bytes),
            Shape::List => Node::List(part(0)),
            Shape::Map => Node::Map(part(0), part(1)),
            Shape::Tuple(len) => Node::Tuple((0..*len).map(part).collect()),
            Shape::Struct { fields, .. } => Node::Struct(members(fields)),
            Shape::Enum(variants) => Node::Enum(members(variants)),
        }
    }

    /// The node for a part, with newtypes taken off. The one after the last type is opaque.
    fn unwrapped(&self, part: Option<usize>) -> usize {
        std::iter::successors(part, |&id| self.types[id].parts.first().copied().flatten())
            .take(self.types.len())
            .find(|&id| self.types[id].shape != Shape::Newtype)
            .unwrap_or(self.types.len())
    }
}
