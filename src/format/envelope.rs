//! The wrapping of every stored structure: magic, version, kind, lengths and a checksum.

use bytes::{Buf, BufMut, Bytes};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::extent::{Compressor, Effort, MAX_RAW_LEN, decompress};
use crate::{Error, Result};

const MAGIC: &[u8; 4] = b"TDLG";
/// The format that is written. All earlier ones are read too.
const VERSION: u16 = 2;
const CHECKSUM_AT: usize = 15;
const PREFIX_LEN: usize = CHECKSUM_AT + 4;
const SEAL_KIND: u8 = b'X';

/// A seal is an empty envelope, so a listing tells it from data by its size.
pub(crate) const SEAL_LEN: u64 = PREFIX_LEN as u64;

/// A structure that is stored in an envelope.
pub(crate) trait Enveloped: Serialize + DeserializeOwned {
    const KIND: u8;

    /// The structure's layout in format 1.
    type V1: DeserializeOwned + Into<Self>;

    fn encode(&self) -> Result<Bytes> {
        Self::envelop(VERSION, &postcard::to_vec(self).map_err(Error::invalid)?)
    }

    /// Wraps the structure's postcard bytes, which have the layout of format `version`.
    fn envelop(version: u16, raw: &[u8]) -> Result<Bytes> {
        let mut body = Vec::new();
        let extent =
            Compressor::with(|compressor| compressor.append(raw, Effort::Normal, &mut body))?;
        Ok(wrap(version, Self::KIND, extent.raw_len, &body))
    }

    /// Reads the envelope that `bytes` start with.
    fn decode(bytes: &[u8]) -> Result<Self> {
        let Some(bytes) = bytes.get(..envelope_len(bytes)?) else {
            return Err(Error::damaged("it is truncated"));
        };
        let (mut prefix, body) = bytes.split_at(PREFIX_LEN);
        let expected = checksum(&prefix[..CHECKSUM_AT], body);
        prefix.advance(MAGIC.len());
        let (version, kind) = (prefix.get_u16_le(), prefix.get_u8());
        let (_, raw_len) = (prefix.get_u32_le(), prefix.get_u32_le());
        // The checksum comes first, so that a flipped bit is not taken for a newer version.
        if prefix.get_u32_le() != expected {
            return Err(Error::damaged("its checksum is wrong"));
        }
        if !(1..=VERSION).contains(&version) {
            return Err(Error::incompatible(format_args!(
                "it has format {version}, and this tidelog reads up to {VERSION}: upgrade tidelog"
            )));
        }
        if kind != Self::KIND {
            return Err(Error::damaged("it is another kind of object"));
        }
        let raw = decompress(body, raw_len)?;
        let decoded = match version {
            1 => postcard::from_bytes::<Self::V1>(&raw).map(Into::into),
            _ => postcard::from_bytes(&raw),
        };
        decoded.map_err(|cause| Error::damaged(format_args!("it does not parse: {cause}")))
    }
}

/// The length of the envelope that `bytes` start with, which may be more than they hold.
pub(crate) fn envelope_len(bytes: &[u8]) -> Result<usize> {
    if bytes.len() < PREFIX_LEN {
        return Err(Error::damaged("it is truncated"));
    }
    let body_len = (&bytes[7..]).get_u32_le();
    if !bytes.starts_with(MAGIC) || body_len > 2 * MAX_RAW_LEN {
        return Err(Error::damaged("it does not start as a tidelog object"));
    }
    Ok(PREFIX_LEN + body_len as usize)
}

/// The object that ends a log. Its bytes are the same in every version of the format, so that a
/// writer of any version knows that it is fenced.
pub(crate) fn seal() -> Bytes {
    wrap(1, SEAL_KIND, 0, &[])
}

pub(crate) fn is_seal(bytes: &[u8]) -> bool {
    *bytes == *seal()
}

fn wrap(version: u16, kind: u8, raw_len: u32, body: &[u8]) -> Bytes {
    let mut out = Vec::with_capacity(PREFIX_LEN + body.len());
    out.put_slice(MAGIC);
    out.put_u16_le(version);
    out.put_u8(kind);
    out.put_u32_le(body.len() as u32);
    out.put_u32_le(raw_len);
    out.put_u32_le(checksum(&out, body));
    out.put_slice(body);
    out.into()
}

fn checksum(prefix: &[u8], body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(prefix);
    hasher.update(body);
    hasher.finalize()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    impl Enveloped for String {
        const KIND: u8 = b'T';
        type V1 = Self;
    }

    #[test]
    fn every_flipped_bit_and_every_truncation_is_damage() -> Result<()> {
        let whole = "some text".to_owned().encode()?;
        assert_eq!(String::decode(&whole)?, "some text");
        for bit in 0..whole.len() * 8 {
            let mut flipped = whole.to_vec();
            flipped[bit / 8] ^= 1 << (bit % 8);
            for bytes in [&flipped[..], &whole[..bit / 8]] {
                assert_eq!(String::decode(bytes).map_err(|e| e.kind()), Err(ErrorKind::Damaged));
            }
        }
        Ok(())
    }

    #[test]
    fn a_newer_format_is_not_called_damage() {
        let error = String::decode(&wrap(VERSION + 1, b'T', 0, b"?")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Incompatible);
    }
}
