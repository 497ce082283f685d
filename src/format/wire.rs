//! The primitives that Kafka's binary formats share: varints, compact and tagged fields, and CRC-32C.

use bytes::Buf;

use crate::{Error, Result};

/// Bytes in the longest varint: 64 bits at seven a byte.
const MAX_VARINT_BYTES: usize = 10;

/// Takes an unsigned varint of up to 64 bits off the front of `input`.
pub(crate) fn take_unsigned(input: &mut &[u8]) -> Option<u64> {
    let mut value = 0_u64;
    for (index, &byte) in input.iter().enumerate().take(MAX_VARINT_BYTES) {
        if index == MAX_VARINT_BYTES - 1 && byte > 1 {
            return None;
        }
        value |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            *input = &input[index + 1..];
            return Some(value);
        }
    }
    None
}

/// Takes a signed varint, which is in zigzag form.
pub(super) fn take_varint(input: &mut &[u8]) -> Option<i64> {
    let zigzag = take_unsigned(input)?;
    Some((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
}

/// Takes a field with a varint length off the front of `input`. The inner `None` is a null field.
pub(super) fn take_field<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match take_varint(input)? {
        -1 => Some(None),
        length => {
            let (field, rest) = input.split_at_checked(usize::try_from(length).ok()?)?;
            *input = rest;
            Some(Some(field))
        }
    }
}

pub(crate) fn put_unsigned(output: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        output.push((value as u8) | 0x80);
        value >>= 7;
    }
    output.push(value as u8);
}

pub(crate) fn put_varint(output: &mut Vec<u8>, value: i64) {
    put_unsigned(output, ((value << 1) ^ (value >> 63)).cast_unsigned());
}

/// A string or bytes of Kafka's flexible messages: the length plus one, then the content.
pub(crate) fn put_compact(output: &mut Vec<u8>, bytes: impl AsRef<[u8]>) {
    put_unsigned(output, bytes.as_ref().len() as u64 + 1);
    output.extend_from_slice(bytes.as_ref());
}

/// Takes what [`put_compact`] wrote. A null is `None` too.
pub(crate) fn take_compact<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = take_unsigned(input)?.checked_sub(1)?;
    input.split_off(..usize::try_from(length).ok()?)
}

/// Takes a string of a message that is `flexible`, or else one with a length of two bytes. The inner `None` is null.
pub(crate) fn take_text<'a>(input: &mut &'a [u8], flexible: bool) -> Option<Option<&'a str>> {
    let length = if flexible {
        take_unsigned(input)?.cast_signed().wrapping_sub(1)
    } else {
        input.try_get_i16().ok()?.into()
    };
    let Ok(length) = usize::try_from(length) else {
        return Some(None);
    };
    std::str::from_utf8(input.split_off(..length)?)
        .ok()
        .map(Some)
}

/// Takes the length of an array, likewise. A null one is empty.
pub(crate) fn take_count(input: &mut &[u8], flexible: bool) -> Option<u64> {
    if flexible {
        return Some(take_unsigned(input)?.saturating_sub(1));
    }
    Some(u64::try_from(input.try_get_i32().ok()?).unwrap_or(0))
}

/// Kafka's tagged fields: a count, then the tag, size and value of each.
pub(crate) fn put_tagged(output: &mut Vec<u8>, fields: &[(u64, Vec<u8>)]) {
    put_unsigned(output, fields.len() as u64);
    for (tag, value) in fields {
        put_unsigned(output, *tag);
        put_unsigned(output, value.len() as u64);
        output.extend_from_slice(value);
    }
}

/// Takes what [`put_tagged`] wrote.
pub(crate) fn take_tagged<'a>(input: &mut &'a [u8]) -> Option<Vec<(u64, &'a [u8])>> {
    let count = take_unsigned(input)?;
    let field = |_| {
        let tag = take_unsigned(input)?;
        let size = take_unsigned(input)?;
        Some((tag, input.split_off(..usize::try_from(size).ok()?)?))
    };
    (0..count).map(field).collect()
}

/// Reads bytes that are tagged fields and nothing else.
pub(crate) fn parse_tagged(mut bytes: &[u8]) -> Option<Vec<(u64, &[u8])>> {
    take_tagged(&mut bytes).filter(|_| bytes.is_empty())
}

pub(super) fn put_field(output: &mut Vec<u8>, field: Option<&[u8]>) {
    put_varint(output, field.map_or(-1, |field| field.len() as i64));
    output.extend_from_slice(field.unwrap_or_default());
}

/// CRC-32C, through the entry point that goes straight to the processor's instructions.
pub(super) fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// Refuses `what` unless `stored` is the CRC of `covered`.
pub(super) fn check_crc(what: impl std::fmt::Display, stored: u32, covered: &[u8]) -> Result<()> {
    let computed = crc32c(covered);
    if computed == stored {
        return Ok(());
    }
    Err(Error::corrupt(format!(
        "{what} fails its CRC check (stored {stored:08x}, computed {computed:08x})"
    )))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::format::testing::seeded;

    #[test]
    fn the_crc_is_castagnoli() {
        assert_eq!(crc32c(b"123456789"), 0xe306_9283);
    }

    #[test]
    fn varints_are_zigzag_with_the_low_bits_first() {
        let mut output = Vec::new();
        for value in [0, -1, 1, 63, 64, -65] {
            put_varint(&mut output, value);
        }
        assert_eq!(output, [0, 1, 2, 0x7e, 0x80, 1, 0x81, 1]);
    }

    #[test]
    fn cut_and_overlong_varints_are_refused() {
        let over_64_bits = [&[0xff_u8; 9][..], &[2]].concat();
        let inputs: [&[u8]; 4] = [&[], &[0x80], &[0x80; 11], &over_64_bits];
        for mut input in inputs {
            assert_eq!(take_varint(&mut input), None);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn varints_round_trip(bits in any::<i64>(), shift in 0..64_u32) {
            for value in [bits >> shift, i64::MIN, i64::MAX] {
                let mut output = Vec::new();
                put_varint(&mut output, value);
                let mut input = output.as_slice();
                prop_assert_eq!(take_varint(&mut input), Some(value));
                prop_assert!(input.is_empty());
            }
        }
    }
}
