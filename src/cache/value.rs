//! Collections that are one value.

use super::{CollectionRef, Entries};
use crate::Result;
use crate::cache::working_set::{Found, Record, RecordKind, WriteSequence};
use crate::store::Change;

impl Entries {
    #[inline]
    pub fn value(&self, found: Found) -> Option<&[u8]> {
        self.set
            .get(found)
            .filter(|record| record.kind == RecordKind::Value)
            .map(|record| record.body)
    }

    #[inline(always)]
    pub fn put_value(&mut self, at: CollectionRef, found: Found, value: &[u8]) -> Result<()> {
        let (write_buffer, work) = (&mut self.write_buffer, &mut self.work);
        let Some(mut written) = self.set.overwrite(found, value) else {
            return self.put_resized(at, found, value);
        };
        let (old, sequence) = (written.get(), write_buffer.sequence());
        if let Some(end) = old.logged_in(sequence) {
            write_buffer.overwrite(at.group, end, at.collection.len(), value);
            return Ok(());
        }
        *work += at.collection.len() + value.len();
        let dead = if old.sequence() == sequence { value.len() } else { 0 };
        let end = write_buffer.push(at.group, &[], Change::Put(at.collection, value), dead);
        written.set(WriteSequence::new(sequence, end));
        Ok(())
    }

    fn put_resized(&mut self, at: CollectionRef, mut found: Found, value: &[u8]) -> Result<()> {
        let sequence = self.write_buffer.sequence();
        let old = self.set.get(found).filter(|old| old.written.sequence() == sequence);
        let dead = old.map_or(0, |old| at.collection.len() + old.body.len());
        let end = self.log(at.group, &[], Change::Put(at.collection, value), dead);
        let record = Record {
            kind: RecordKind::Value,
            written: WriteSequence::new(sequence, end),
            body: value,
        };
        self.set.set(&mut found, at.collection, record)
    }
}
