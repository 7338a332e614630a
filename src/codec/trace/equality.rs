//! Finds the parts of a key type whose equal values can have different bytes.
//!
//! To serde, a hash set is a list and a path is a string. Only the name of the type that a visitor
//! builds tells them apart.

use super::graph::{Graph, Shape};
use crate::codec::schema::Scalar;

const UNORDERED: &str = "whose order may differ between equal keys: use a `BTreeSet` or a sorted \
    `Vec`. If entries are stored under such keys, first merge them with `offline::Editor`";
const PATH: &str = "and equal paths such as `a/b` and `a//b` have different bytes: use a `String`, \
    or wrap the key in `codec::Verbatim`. Both open the stored state";

/// Refuses a type that has no canonical encoding. Otherwise returns how many of its parts have
/// other encodings too, which stored keys may use.
pub fn count_canonical_parts(graph: &Graph) -> Result<u32, String> {
    let mut count = 0;
    for (id, part) in graph.types.iter().enumerate() {
        let without_arguments = part.visited_type.split('<').next().unwrap_or_default();
        let name = without_arguments.rsplit("::").next().unwrap_or_default();
        let refuse = |reason| Err(format!("{} has a `{name}`, {reason}", graph.place(id)));
        match (&part.shape, name) {
            (Shape::List, "HashSet" | "IndexSet" | "BinaryHeap") => return refuse(UNORDERED),
            (Shape::Scalar(Scalar::String), "PathBuf") => return refuse(PATH),
            (Shape::List, "BTreeSet") | (Shape::Scalar(Scalar::F32 | Scalar::F64), _) => count += 1,
            _ => {}
        }
    }
    Ok(count)
}
