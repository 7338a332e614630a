use std::marker::PhantomData;
use std::sync::Arc;

use super::Ttl;
use crate::backend::{Migration, check_read_back};
use crate::codec::Codec;

/// How to open a state whose values are `V`. A plain name converts into one.
///
/// ```
/// use std::time::Duration;
/// use tidelog::state::{Spec, Ttl};
///
/// let spec = Spec::<u64>::new("total")
///     .ttl(Ttl::after_write(Duration::from_secs(3600)))
///     .migrate_from(|old: u32| u64::from(old));
/// ```
pub struct Spec<V> {
    pub(super) name: String,
    pub(super) ttl: Option<Ttl>,
    pub(super) migrations: Vec<Migration>,
    value: PhantomData<fn() -> V>,
}

impl<V> Spec<V> {
    /// The name identifies the state within its operator, across restarts.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ttl: None, migrations: Vec::new(), value: PhantomData }
    }

    /// Lets entries of keyed state expire. Turning this on or off for stored state rewrites that
    /// state when it is opened. Entries that had no TTL count as written then, and entries that had
    /// expired at the restored checkpoint stay expired.
    #[must_use]
    pub fn ttl(mut self, ttl: Ttl) -> Self {
        self.ttl = Some(ttl);
        self
    }

    /// If the state is stored with values of type `Old`, converts them all when it is opened.
    /// Call it once for each old type. A crash in between restores the old values.
    #[must_use]
    pub fn migrate_from<Old: Codec>(
        mut self,
        convert: impl Fn(Old) -> V + Send + Sync + 'static,
    ) -> Self
    where
        V: Codec,
    {
        let convert = Arc::new(move |old: &[u8], new: &mut Vec<u8>| {
            let start = new.len();
            convert(Old::decode(old)?).encode(new)?;
            // The old value is about to be replaced, so this is the last moment to refuse.
            check_read_back::<V>(new.get(start..).unwrap_or_default())
        });
        self.migrations.push(Migration { from: Old::schema(), convert });
        self
    }
}

impl<V> From<&str> for Spec<V> {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

impl<V> From<String> for Spec<V> {
    fn from(name: String) -> Self {
        Self::new(name)
    }
}

impl<V> std::fmt::Debug for Spec<V> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Spec")
            .field("name", &self.name)
            .field("ttl", &self.ttl)
            .finish_non_exhaustive()
    }
}
