//! Handling a few bytes. Most keys and many values are short, and for those a call of `memcpy` or
//! `memcmp` costs several times as much as some overlapping loads. Their lengths vary at random, so
//! a branch on the length would cost as much again.

/// All of 4 to 16 bytes, some of them twice. Among bytes of one length, it tells any two apart.
#[inline(always)]
pub(crate) fn digest(bytes: &[u8]) -> Option<u128> {
    if bytes.len() > 16 {
        return None;
    }
    let (last, step) = (bytes.len().checked_sub(4)?, bytes.len() / 8 * 4);
    let word = |at: usize| Some(u128::from(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?)));
    Some(word(0)? | word(step)? << 32 | word(last - step)? << 64 | word(last)? << 96)
}

#[inline(always)]
pub(crate) fn equal(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && digest(a).map_or_else(|| a == b, |a| Some(a) == digest(b))
}

/// Appends a number below 2^56 as LEB128, seven bits to a byte.
#[inline(always)]
pub(crate) fn append_varint(out: &mut Vec<u8>, number: u64) {
    let len = (number | 1).ilog2() as usize / 7 + 1;
    let spread = number & 0x0fff_ffff | (number & 0x00ff_ffff_f000_0000) << 4;
    let spread = spread & 0x0000_3fff_0000_3fff | (spread & 0x0fff_c000_0fff_c000) << 2;
    let spread = spread & 0x007f_007f_007f_007f | (spread & 0x3f80_3f80_3f80_3f80) << 1;
    let continued = 0x8080_8080_8080_8080 & ((1 << (8 * (len - 1))) - 1);
    let end = out.len() + len;
    out.extend_from_slice(&(spread | continued).to_le_bytes());
    out.truncate(end);
}

/// Like `copy_from_slice`.
#[inline(always)]
pub(crate) fn copy(to: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..][..N].copy_from_slice(&from[last..]);
    }
    match from.len() {
        len @ 1..4 => (to[0], to[len / 2], to[len - 1]) = (from[0], from[len / 2], from[len - 1]),
        4..8 => ends::<4>(to, from),
        8..=16 => ends::<8>(to, from),
        _ => to.copy_from_slice(from),
    }
}

/// Like `extend_from_slice`.
#[inline(always)]
pub(crate) fn append(out: &mut Vec<u8>, bytes: &[u8]) {
    let start = out.len();
    match *bytes {
        [] => {}
        [a] => out.push(a),
        // Byte by byte, as they were just written: a wider load would stall on those stores.
        [a, b] => out.extend([a, b]),
        [a, b, c] => out.extend([a, b, c]),
        _ if bytes.len() <= 16 => {
            out.extend_from_slice(&[0; 16]);
            out.truncate(start + bytes.len());
            copy(&mut out[start..], bytes);
        }
        _ => out.extend_from_slice(bytes),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_varint_is_what_postcard_writes() {
        for number in
            (0..56).flat_map(|bit| [1 << bit, (2 << bit) - 1, 0x00a5_5a3c_c396_69f0 >> bit])
        {
            let mut out = Vec::new();
            append_varint(&mut out, number);
            assert_eq!(Ok(out), postcard::to_vec(&number));
        }
    }

    #[test]
    fn they_agree_with_the_standard_library_at_every_length() {
        for len in 0..20 {
            let (bytes, mut out) = (Vec::from_iter(1..=len), vec![99]);
            append(&mut out, &bytes);
            assert_eq!(out, [&[99], &bytes[..]].concat());
            let mut copied = vec![0; bytes.len()];
            copy(&mut copied, &bytes);
            assert!(copied == bytes && equal(&copied, &bytes) && !equal(&out, &bytes));
            for at in 0..bytes.len() {
                copied[at] = 0;
                assert!(!equal(&copied, &bytes));
                copied[at] = bytes[at];
            }
        }
    }
}
