//! Reads one sorted run forward, a block at a time.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::{BlockHandle, Index};
use crate::Result;
use crate::format::sort::sort_prefix;
use crate::format::{check_bytes, decompress_frame, record};
use crate::lsm::part_cache::{FooterBytes, FooterPart};
use crate::lsm::{Table, TableStore};
use crate::store::{Change, clamp};

pub(crate) struct RunCursor<'a> {
    store: &'a TableStore,
    /// The current table, and those after it.
    tables: &'a [Arc<Table>],
    /// The current table's index, and the next block in it.
    index: Option<FooterBytes<'a>>,
    next_block: usize,
    /// The most stored bytes to read at once. A read starts small, and doubles up to this.
    max_read_len: u64,
    /// Stored bytes of the current table that are read and not verified, and their offset.
    read_ahead: (Vec<u8>, u64),
    records: Bytes,
    /// The current record among `records`.
    record: Range<usize>,
    /// The block of a large put, while `records` has only its key.
    unloaded: Option<BlockHandle>,
}

impl<'a> RunCursor<'a> {
    /// Returns a cursor at the first record of `tables` whose key is not less than `from`.
    pub fn seek(
        store: &'a TableStore,
        tables: &'a [Arc<Table>],
        from: &[u8],
    ) -> Result<Option<Self>> {
        let mut cursor = Self::new(store, tables, Bytes::new());
        cursor.tables = &tables[tables.partition_point(|table| *table.metadata.last_key < *from)..];
        let Some(table) = cursor.tables.first() else { return Ok(None) };
        let index = cursor.index.insert(store.get_footer_part(table, FooterPart::Index)?);
        cursor.next_block = Index::parse(index)?.seek(from);
        while cursor.load_next_block()? {
            let (mut rest, prefix) = (&cursor.records[..], sort_prefix(from));
            while let (start, Some(change)) =
                (cursor.records.len() - rest.len(), record::pop(&mut rest))
            {
                if (sort_prefix(change.key()), change.key()) >= (prefix, from) {
                    cursor.record = start..cursor.records.len() - rest.len();
                    return Ok(Some(cursor));
                }
            }
            if !rest.is_empty() {
                return Err(record::malformed_error());
            }
        }
        Ok(None)
    }

    /// Returns a cursor at the first of some sorted `records` that are in no table.
    pub fn over_records(store: &'a TableStore, records: Bytes) -> Result<Option<Self>> {
        let mut cursor = Self::new(store, &[], records);
        Ok(cursor.advance()?.then_some(cursor))
    }

    fn new(store: &'a TableStore, tables: &'a [Arc<Table>], records: Bytes) -> Self {
        let (max_read_len, read_ahead) = (store.budget.buffer as u64, Default::default());
        Self {
            store,
            tables,
            index: None,
            next_block: 0,
            max_read_len,
            read_ahead,
            records,
            record: 0..0,
            unloaded: None,
        }
    }

    #[inline]
    pub fn key(&self) -> &[u8] {
        record::first(&self.records[self.record.start..]).key()
    }

    /// Returns the current record. A large value is read only now.
    #[inline]
    pub fn read_change(&mut self) -> Result<Change<'_>> {
        if self.unloaded.is_some() {
            self.load_large_put()?;
        }
        Ok(record::first(&self.records[self.record.start..]))
    }

    #[cold]
    fn load_large_put(&mut self) -> Result<()> {
        let (Some(block), Some(table)) = (self.unloaded.take(), self.tables.first()) else {
            return Ok(());
        };
        let key = self.key().to_vec();
        self.load_block(table, block)?;
        self.record = 0..self.records.len();
        let mut rest = &self.records[..];
        match record::pop(&mut rest) {
            Some(Change::Put(found, _)) if found == key && rest.is_empty() => Ok(()),
            _ => Err(table.add_context(record::malformed_error())),
        }
    }

    /// Moves to the next record, and says whether there is one.
    #[inline]
    pub fn advance(&mut self) -> Result<bool> {
        loop {
            let mut rest = &self.records[self.record.end..];
            if record::pop(&mut rest).is_some() {
                self.record = self.record.end..self.records.len() - rest.len();
                return Ok(true);
            }
            if !rest.is_empty() {
                return Err(record::malformed_error());
            }
            if !self.load_next_block()? {
                return Ok(false);
            }
        }
    }

    fn load_next_block(&mut self) -> Result<bool> {
        while let Some(table) = self.tables.first() {
            let index = match &self.index {
                Some(index) => index,
                None => self.index.insert(self.store.get_footer_part(table, FooterPart::Index)?),
            };
            let (index, block_index) = (Index::parse(index)?, self.next_block);
            if let Some(block) = index.get(block_index) {
                (self.next_block, self.unloaded) = (block_index + 1, None);
                let Some(key) = index.get_single_key(block_index) else {
                    return self.load_block(table, block).map(|()| true);
                };
                let mut header = Vec::new();
                record::push_put_header(&mut header, key, 0);
                (self.records, self.record, self.unloaded) = (header.into(), 0..0, Some(block));
                return Ok(true);
            }
            (self.tables, self.index, self.next_block) = (&self.tables[1..], None, 0);
            self.read_ahead.0.clear();
        }
        Ok(false)
    }

    fn load_block(&mut self, table: &Arc<Table>, block: BlockHandle) -> Result<()> {
        let (BlockHandle { range, checksum }, (buffer, offset)) = (block, &mut self.read_ahead);
        if buffer.is_empty() || range.start < *offset || range.end > *offset + buffer.len() as u64 {
            let read_len = self.max_read_len.min(2 * buffer.len() as u64);
            let end = table.metadata.index.offset.min(range.start + read_len).max(range.end);
            *offset = range.start;
            self.store.read_local(table, range.start..end, buffer);
        }
        let within = (range.start - *offset) as usize..range.end.saturating_sub(*offset) as usize;
        let (stored, mut records) =
            (clamp(buffer, within), Vec::from(std::mem::take(&mut self.records)));
        self.record = 0..0;
        match check_bytes(stored, range.clone(), checksum) {
            Ok(()) => decompress_frame(stored, &mut records),
            Err(_) => {
                decompress_frame(&self.store.read_remote(table, range, checksum)?, &mut records)
            }
        }
        .map_err(|cause| table.add_context(cause))?;
        self.records = records.into();
        if buffer.len() as u64 > self.max_read_len {
            *buffer = Vec::new();
        }
        Ok(())
    }
}
