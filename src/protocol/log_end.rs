//! Where a writer's log ends, and what its last objects say.

use crate::Result;
use crate::dfs::{Created, Dfs, Listed};
use crate::format::{
    CheckpointName, Header, LogId, Marker, Object, ObjectPrefix, Outcome, SEAL_LEN, SegmentNumber,
    is_seal, seal,
};

/// How far past a listing a reader follows a log that is still growing.
const PROBES: SegmentNumber = 8;

/// A log whose segments below `end` have all been written. There may be more.
pub(super) struct Prefix {
    log: LogId,
    end: SegmentNumber,
    sealed: bool,
    /// The header of the highest listed segment, which is often the last.
    highest: Option<Header>,
}

/// What a reader needs to know of one log.
pub(super) struct LogView {
    pub log: LogId,
    pub sealed: bool,
    /// How many segments have been written.
    pub end: SegmentNumber,
    /// As its last object records them.
    pub durable_count: SegmentNumber,
    pub oldest_retained: Option<CheckpointName>,
    pub history: Vec<Outcome>,
    /// All from that oldest retained checkpoint onward, oldest first.
    pub markers: Vec<(SegmentNumber, Marker)>,
}

impl Prefix {
    /// As far as a listing proves. Segments below the highest durable count may have been collected.
    pub async fn listed(dfs: &Dfs, log: LogId) -> Result<Self> {
        let listed = dfs.list(ObjectPrefix::Log(log)).await?;
        let mut prefix = Self { log, end: 0, sealed: false, highest: None };
        let Some(&Listed { object: object @ Object::Segment(_, highest), size }) = listed.last()
        else {
            return Ok(prefix);
        };
        if size == SEAL_LEN && dfs.get(object).await?.is_some_and(|bytes| is_seal(&bytes)) {
            return Ok(Self { end: highest, sealed: true, ..prefix });
        }
        let header = dfs.header(log, highest).await?;
        (prefix.end, prefix.highest) = (header.durable_count, Some(header));
        for found in listed {
            if found.object == prefix.next() && found.size != SEAL_LEN {
                prefix.end += 1;
            }
        }
        Ok(prefix)
    }

    /// Extends it by reading, since a listing never proves that a segment is free.
    pub async fn probe(mut self, dfs: &Dfs) -> Result<Self> {
        let limit = self.end + PROBES;
        while !self.sealed && self.end < limit {
            match dfs.get_range(self.next(), 0..SEAL_LEN + 1).await? {
                Some(found) => self.pass(&found),
                None => break,
            }
        }
        Ok(self)
    }

    /// Puts a seal in the first free segment. The writer acknowledges in segment order, so it can
    /// acknowledge nothing from there on.
    pub async fn seal(mut self, dfs: &Dfs) -> Result<Self> {
        if self.sealed {
            dfs.make_durable(self.next()).await?;
        }
        while !self.sealed {
            match dfs.create(self.next(), &seal().into()).await? {
                Created::Ours => self.sealed = true,
                Created::Taken(found) => self.pass(&found),
            }
        }
        Ok(self)
    }

    /// Reads the markers from the oldest retained checkpoint onward, each of which points to the
    /// one before.
    pub async fn view(self, dfs: &Dfs) -> Result<LogView> {
        let Self { log, end, sealed, highest } = self;
        let (history, markers) = Default::default();
        let mut view =
            LogView { log, sealed, end, durable_count: 0, oldest_retained: None, history, markers };
        let Some(last) = end.checked_sub(1) else { return Ok(view) };
        let mut header = match highest {
            Some(header) if header.segment == last => header,
            _ => dfs.header(log, last).await?,
        };
        (view.durable_count, view.oldest_retained) = (header.durable_count, header.oldest_retained);
        view.history = std::mem::take(&mut header.history);
        let oldest_retained = view.oldest_retained;
        let retained =
            |id| Some(CheckpointName { generation: log.generation.number, id }) >= oldest_retained;
        loop {
            let markers = header.markers.into_iter().rev().filter(|marker| retained(marker.id));
            view.markers.extend(markers.map(|marker| (header.segment, marker)));
            match header.previous_marker {
                Some(previous) if retained(previous.id) => {
                    header = dfs.header(log, previous.segment).await?;
                }
                _ => break,
            }
        }
        view.markers.reverse();
        Ok(view)
    }

    fn next(&self) -> Object {
        Object::Segment(self.log, self.end)
    }

    fn pass(&mut self, found: &[u8]) {
        self.sealed = is_seal(found);
        self.end += u64::from(!self.sealed);
    }
}

/// Reads a log that may be live, and leaves it so.
pub(super) async fn observe(dfs: &Dfs, log: LogId) -> Result<LogView> {
    Prefix::listed(dfs, log).await?.probe(dfs).await?.view(dfs).await
}

/// Ends a writer's own log at `end`, all segments below being durable. It tells collectors that no
/// snapshot of that writer will be named any more.
pub(crate) async fn seal_own(dfs: &Dfs, log: LogId, end: SegmentNumber) -> Result<()> {
    Prefix { log, end, sealed: false, highest: None }.seal(dfs).await.map(drop)
}
