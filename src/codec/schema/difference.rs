//! Whether bytes of one schema can be read with another.

use std::collections::HashSet;

use super::{Member, Node, Schema};

/// A stored node and the opened node in its place.
struct Pair {
    stored: usize,
    opened: usize,
    /// The pair that this is a part of, and the step from there.
    within: Option<(usize, String)>,
}

impl Schema {
    /// Where `opened` would misread what was stored with this schema, or `None` if nowhere.
    ///
    /// Two changes are compatible: variants added at the end of an enum, and a field or variant
    /// renamed with its old name as a `#[serde(alias)]`.
    pub fn difference(&self, opened: &Schema) -> Option<String> {
        let mut pairs = vec![Pair { stored: 0, opened: 0, within: None }];
        let mut seen = HashSet::from([(0, 0)]);
        let mut at = 0;
        while let Some(pair) = pairs.get(at) {
            match self.compare(opened, pair) {
                Err(change) if at == 0 => return Some(change),
                Err(change) => return Some(format!("at `{}`, {change}", path(&pairs, at))),
                Ok(parts) => pairs.extend(
                    parts.into_iter().filter(|part| seen.insert((part.1, part.2))).map(
                        |(step, stored, opened)| Pair { stored, opened, within: Some((at, step)) },
                    ),
                ),
            }
            at += 1;
        }
        None
    }

    /// The change in one node, or else its parts to compare.
    fn compare(&self, other: &Schema, pair: &Pair) -> Result<Vec<(String, usize, usize)>, String> {
        let members = |old: &[Member], new: &[Member]| {
            old.iter().zip(new).map(|(old, new)| (format!(".{new}"), old.node, new.node)).collect()
        };
        match (&self.0[pair.stored], &other.0[pair.opened]) {
            (Node::Option(old), Node::Option(new)) => Ok(vec![("?".into(), *old, *new)]),
            (Node::List(old), Node::List(new)) => Ok(vec![("[]".into(), *old, *new)]),
            (Node::Map(old_key, old), Node::Map(new_key, new)) => {
                Ok(vec![("[key]".into(), *old_key, *new_key), ("[value]".into(), *old, *new)])
            }
            (Node::Tuple(old), Node::Tuple(new)) if old.len() == new.len() => {
                Ok((0..old.len()).map(|i| (format!(".{i}"), old[i], new[i])).collect())
            }
            (Node::Struct(old), Node::Struct(new)) => match member_change(old, new) {
                Some(change) => Err(format!("the field {change}")),
                None => Ok(members(old, new)),
            },
            (Node::Enum(old), Node::Enum(new)) => match member_change(old, new) {
                Some(change) if !starts_with(new, old) => Err(format!("the variant {change}")),
                _ => Ok(members(old, new)),
            },
            (old, new) if old == new => Ok(Vec::new()),
            _ => Err(format!("{} became {}", self.show(pair.stored), other.show(pair.opened))),
        }
    }
}

fn same(old: &Member, new: &Member) -> bool {
    old.names == new.names || old.names.iter().any(|name| new.names.contains(name))
}

fn starts_with(new: &[Member], old: &[Member]) -> bool {
    new.len() >= old.len() && old.iter().zip(new).all(|(old, new)| same(old, new))
}

/// What happened at the first position where the names differ.
fn member_change(old: &[Member], new: &[Member]) -> Option<String> {
    let at = old.iter().zip(new).take_while(|(old, new)| same(old, new)).count();
    let among = |member, others: &[Member]| others.iter().any(|other| same(member, other));
    Some(match (old.get(at), new.get(at)) {
        (None, None) => return None,
        (Some(was), None) => format!("`{was}` was removed"),
        (None, Some(is)) => format!("`{is}` was added"),
        (Some(was), Some(is)) => match (among(was, new), among(is, old)) {
            (true, true) => format!("`{is}` was moved ahead of `{was}`"),
            (true, false) => format!("`{is}` was added ahead of `{was}`"),
            (false, true) => format!("`{was}` was removed"),
            (false, false) => format!("`{was}` was renamed to or replaced by `{is}`"),
        },
    })
}

fn path(pairs: &[Pair], mut at: usize) -> String {
    let mut steps = Vec::new();
    while let Some((outer, step)) = &pairs[at].within {
        steps.push(step.as_str());
        at = *outer;
    }
    steps.into_iter().rev().collect()
}
