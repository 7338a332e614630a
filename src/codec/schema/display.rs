//! A schema on one line.

use std::fmt::{self, Display, Formatter};

use super::{Member, Node, Scalar, Schema};

/// Shared nodes can unfold exponentially, so the line is cut at these.
const MAX_NODES: usize = 200;
const MAX_DEPTH: usize = 16;

/// `^n` stands for the type `n` levels further out, `?` for an unseen one, and `…` for more.
impl Display for Schema {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.show(0).fmt(f)
    }
}

impl Schema {
    pub(super) fn show(&self, node: usize) -> impl Display {
        fmt::from_fn(move |f| {
            Printer { nodes: &self.0, f, enclosing: Vec::new(), budget: MAX_NODES }.node(node)
        })
    }
}

struct Printer<'a, 'f> {
    nodes: &'a [Node],
    f: &'a mut Formatter<'f>,
    enclosing: Vec<usize>,
    budget: usize,
}

impl Printer<'_, '_> {
    fn node(&mut self, id: usize) -> fmt::Result {
        if let Some(levels) = self.enclosing.iter().rev().position(|&outer| outer == id) {
            self.budget = self.budget.saturating_sub(1);
            return write!(self.f, "^{}", levels + 1);
        }
        if self.budget == 0 || self.enclosing.len() == MAX_DEPTH {
            return self.f.write_str("…");
        }
        self.budget -= 1;
        self.enclosing.push(id);
        let nodes = self.nodes;
        match &nodes[id] {
            Node::Scalar(Scalar::Unit) => self.f.write_str("()"),
            Node::Scalar(scalar) => self.f.write_str(&format!("{scalar:?}").to_lowercase()),
            Node::Option(part) => self.between("option<", *part, ">"),
            Node::List(part) => self.between("[", *part, "]"),
            Node::Map(key, value) => self.list("map<", &[*key, *value], ">", Self::element),
            Node::Tuple(parts) if parts.len() > 3 && parts.iter().all(|part| *part == parts[0]) => {
                self.between("[", parts[0], &format!("; {}]", parts.len()))
            }
            Node::Tuple(parts) => self.list("(", parts, ")", Self::element),
            Node::Struct(fields) => self.list("{", fields, "}", Self::field),
            Node::Enum(variants) => self.list("enum {", variants, "}", Self::variant),
            Node::Custom(name) => write!(self.f, "custom {name:?}"),
            Node::Opaque => self.f.write_str("?"),
        }?;
        self.enclosing.pop();
        Ok(())
    }

    fn between(&mut self, open: &str, id: usize, close: &str) -> fmt::Result {
        self.list(open, &[id], close, Self::element)
    }

    fn list<T>(
        &mut self,
        open: &str,
        items: &[T],
        close: &str,
        print: fn(&mut Self, &T) -> fmt::Result,
    ) -> fmt::Result {
        self.f.write_str(open)?;
        for (index, item) in items.iter().enumerate() {
            self.f.write_str(if index == 0 { "" } else { ", " })?;
            if self.budget == 0 {
                self.f.write_str("…")?;
                break;
            }
            print(self, item)?;
        }
        self.f.write_str(close)
    }

    fn element(&mut self, id: &usize) -> fmt::Result {
        self.node(*id)
    }

    fn field(&mut self, field: &Member) -> fmt::Result {
        write!(self.f, "{field}: ")?;
        self.node(field.node)
    }

    fn variant(&mut self, variant: &Member) -> fmt::Result {
        write!(self.f, "{variant}")?;
        match self.nodes[variant.node] {
            Node::Scalar(Scalar::Unit) => {
                self.budget -= 1;
                Ok(())
            }
            _ => self.between("(", variant.node, ")"),
        }
    }
}

impl Display for Member {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.names.join("|").escape_debug().fmt(f)
    }
}
