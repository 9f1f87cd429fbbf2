//! Searches, compares and copies short runs of bytes, sixteen at a time. The standard library would
//! call a function for each, which in WebAssembly goes byte by byte, or out to the host.
#![allow(unsafe_code)]

const WIDTH: usize = 16;
/// A longer run is worth a call.
const SHORT_BYTES: usize = 256;

#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
mod lanes {
    use std::arch::wasm32::{u8x16_bitmask, u8x16_le, u8x16_splat, u8x16_sub, v128};

    /// A bit for each byte from `low` to `high`.
    #[inline(always)]
    pub fn within(bytes: &[u8; 16], low: u8, high: u8) -> u32 {
        // SAFETY: both types are any 16 bytes.
        let bytes = unsafe { std::mem::transmute::<[u8; 16], v128>(*bytes) };
        u8x16_bitmask(u8x16_le(u8x16_sub(bytes, u8x16_splat(low)), u8x16_splat(high - low))).into()
    }

    /// A bit for each quote, backslash and control character.
    #[inline(always)]
    pub fn special(bytes: &[u8; 16]) -> u32 {
        use std::arch::wasm32::{u8x16_eq, v128_or, v128_xor};
        // SAFETY: as above.
        let bytes = unsafe { std::mem::transmute::<[u8; 16], v128>(*bytes) };
        // With that bit turned, a quote is the next after the control characters.
        let low = u8x16_le(v128_xor(bytes, u8x16_splat(2)), u8x16_splat(0x20));
        u8x16_bitmask(v128_or(low, u8x16_eq(bytes, u8x16_splat(b'\\')))).into()
    }
}

#[cfg(target_arch = "x86_64")]
mod lanes {
    use std::arch::x86_64::{
        _mm_cmpeq_epi8, _mm_loadu_si128, _mm_min_epu8, _mm_movemask_epi8, _mm_or_si128,
        _mm_set1_epi8, _mm_sub_epi8, _mm_xor_si128,
    };

    #[inline(always)]
    pub fn within(bytes: &[u8; 16], low: u8, high: u8) -> u32 {
        // SAFETY: every x86-64 has SSE2, and the load is of the array's 16 bytes.
        unsafe {
            let above = _mm_sub_epi8(_mm_loadu_si128(bytes.as_ptr().cast()), _mm_set1_epi8(low as i8));
            let capped = _mm_min_epu8(above, _mm_set1_epi8((high - low) as i8));
            _mm_movemask_epi8(_mm_cmpeq_epi8(capped, above)) as u32
        }
    }

    #[inline(always)]
    pub fn special(bytes: &[u8; 16]) -> u32 {
        // SAFETY: as above.
        unsafe {
            let bytes = _mm_loadu_si128(bytes.as_ptr().cast());
            let turned = _mm_xor_si128(bytes, _mm_set1_epi8(2));
            let low = _mm_cmpeq_epi8(_mm_min_epu8(turned, _mm_set1_epi8(0x20)), turned);
            let backslash = _mm_cmpeq_epi8(bytes, _mm_set1_epi8(b'\\' as i8));
            _mm_movemask_epi8(_mm_or_si128(low, backslash)) as u32
        }
    }
}

#[cfg(not(any(target_arch = "x86_64", all(target_arch = "wasm32", target_feature = "simd128"))))]
use self::plain_lanes as lanes;

/// Eight at a time, where there is no SIMD.
#[cfg(any(test, not(any(target_arch = "x86_64", target_feature = "simd128"))))]
mod plain_lanes {
    const ONES: u64 = u64::MAX / 255;
    const HIGH: u64 = ONES * 0x80;

    #[inline(always)]
    fn gather(bytes: &[u8; 16], flags: impl Fn(u64) -> u64) -> u32 {
        let all = u128::from_le_bytes(*bytes);
        let bits = |word: u64| (((flags(word) & HIGH) >> 7).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u32;
        bits(all as u64) | bits((all >> 64) as u64) << 8
    }

    /// For ASCII bounds.
    #[inline(always)]
    fn flags(word: u64, low: u8, high: u8) -> u64 {
        let from = |bound: u8| (word | HIGH) - ONES * u64::from(bound);
        from(low) & !from(high + 1) & !word
    }

    #[inline(always)]
    pub fn within(bytes: &[u8; 16], low: u8, high: u8) -> u32 {
        gather(bytes, |word| flags(word, low, high))
    }

    #[inline(always)]
    pub fn special(bytes: &[u8; 16]) -> u32 {
        gather(bytes, |word| flags(word ^ (ONES * 2), 0, 0x20) | flags(word, b'\\', b'\\'))
    }
}

/// The first place from `at` that `found` has a bit for, and `is` is true of; or else the end.
#[inline(always)]
fn find(bytes: &[u8], mut at: usize, found: impl Fn(&[u8; WIDTH]) -> u32, is: fn(u8) -> bool) -> usize {
    while let Some(chunk) = bytes.get(at..).and_then(<[u8]>::first_chunk) {
        match found(chunk) {
            0 => at += WIDTH,
            bits => return at + bits.trailing_zeros() as usize,
        }
    }
    find_in_tail(bytes, at, is)
}

#[inline(always)]
fn find_in_tail(bytes: &[u8], mut at: usize, is: fn(u8) -> bool) -> usize {
    while bytes.get(at).is_some_and(|byte| !is(*byte)) {
        at += 1;
    }
    at
}

/// The end of the bytes from `at` that stand in a JSON string as they are.
#[inline(always)]
pub fn plain_end(bytes: &[u8], at: usize) -> usize {
    find(bytes, at, lanes::special, |byte| matches!(byte, 0..0x20 | b'"' | b'\\'))
}

#[inline(always)]
pub fn digits_end(bytes: &[u8], at: usize) -> usize {
    find(bytes, at, |chunk| lanes::within(chunk, b'0', b'9') ^ 0xffff, |byte| !byte.is_ascii_digit())
}

/// The next line feed, or the end.
#[inline]
pub fn line_end(bytes: &[u8], mut at: usize) -> usize {
    let feeds = |chunk: &[u8; WIDTH]| lanes::within(chunk, b'\n', b'\n');
    while let Some(block) = bytes.get(at..).and_then(<[u8]>::first_chunk::<64>) {
        let [a, b, c, d] = [0, 1, 2, 3].map(|index| u64::from(feeds(&block.as_chunks().0[index])));
        match a | b << 16 | c << 32 | d << 48 {
            0 => at += 64,
            bits => return at + bits.trailing_zeros() as usize,
        }
    }
    find(bytes, at, feeds, |byte| byte == b'\n')
}

/// Whether a JSON string holds the text as it is.
#[inline]
pub fn is_plain(text: &str) -> bool {
    let (bytes, mut chunk) = (text.as_bytes(), [b' '; WIDTH]);
    if let Some(last) = bytes.last_chunk() {
        return bytes.as_chunks().0.iter().chain([last]).all(|own| lanes::special(own) == 0);
    } else if let Some((first, last)) = bytes.first_chunk::<8>().zip(bytes.last_chunk::<8>()) {
        chunk[..8].copy_from_slice(first);
        chunk[8..].copy_from_slice(last);
    } else if let Some((first, last)) = bytes.first_chunk::<4>().zip(bytes.last_chunk::<4>()) {
        chunk[..4].copy_from_slice(first);
        chunk[4..8].copy_from_slice(last);
    } else {
        return plain_end(bytes, 0) == bytes.len();
    }
    lanes::special(&chunk) == 0
}

/// As `==`.
#[inline(always)]
pub fn same(one: impl AsRef<[u8]>, other: impl AsRef<[u8]>) -> bool {
    let (one, other) = (one.as_ref(), other.as_ref());
    one.len() == other.len() && same_of_one_length(one, other)
}

#[inline]
fn same_of_one_length(one: &[u8], other: &[u8]) -> bool {
    let word = |bytes: Option<&[u8; 8]>| bytes.map_or(0, |own| u64::from_le_bytes(*own));
    let half = |bytes: Option<&[u8; 4]>| bytes.map_or(0, |own| u32::from_le_bytes(*own));
    match one.len() {
        0..4 => one.first() == other.first() && one.get(1) == other.get(1) && one.get(2) == other.get(2),
        4..8 => half(one.first_chunk()) == half(other.first_chunk()) && half(one.last_chunk()) == half(other.last_chunk()),
        8..=16 => word(one.first_chunk()) == word(other.first_chunk()) && word(one.last_chunk()) == word(other.last_chunk()),
        _ => {
            let mut words = one.as_chunks().0.iter().zip(other.as_chunks().0);
            words.all(|(one, other)| word(Some(one)) == word(Some(other)))
                && word(one.last_chunk()) == word(other.last_chunk())
        }
    }
}

/// The place after `wanted`, if that stands at `at`.
#[inline(always)]
pub fn after(bytes: &[u8], at: usize, wanted: &str) -> Option<usize> {
    let end = at + wanted.len();
    same_of_one_length(wanted.as_bytes(), bytes.get(at..end)?).then_some(end)
}

/// As `push_str`.
#[inline]
pub fn append(out: &mut String, text: &str) {
    // SAFETY: it adds the whole of a `str`.
    append_bytes(unsafe { out.as_mut_vec() }, text.as_bytes());
}

#[inline]
fn append_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    let length = bytes.len();
    if length > SHORT_BYTES {
        return out.extend_from_slice(bytes);
    }
    out.reserve(length);
    let (from, to) = (bytes.as_ptr(), out.spare_capacity_mut().as_mut_ptr().cast::<u8>());
    // SAFETY: there is room for `length` more. Each copy lies within the first `length` bytes of
    // both sides, and together they cover those.
    unsafe {
        macro_rules! copy {
            ($unit:ty, $($at:expr),*) => {{
                $(to.add($at).cast::<$unit>().write_unaligned(from.add($at).cast::<$unit>().read_unaligned());)*
            }};
        }
        match length {
            0 => {}
            1..4 => copy!(u8, 0, length / 2, length - 1),
            4..8 => copy!(u32, 0, length - 4),
            8..16 => copy!(u64, 0, length - 8),
            16..=32 => copy!(Lane, 0, length - 16),
            _ => {
                let mut at = 0;
                while at + 32 < length {
                    copy!(Lane, at, at + 16);
                    // Keeps the compiler from making the loop a call again.
                    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
                    at += 32;
                }
                copy!(Lane, length - 32, length - 16);
            }
        }
        out.set_len(out.len() + length);
    }
}

#[cfg(target_arch = "wasm32")]
type Lane = std::arch::wasm32::v128;
#[cfg(not(target_arch = "wasm32"))]
type Lane = [u8; WIDTH];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_lanes_finds_the_bytes_that_it_should() {
        for (byte, place) in (0..=u8::MAX).flat_map(|byte| (0..WIDTH).map(move |place| (byte, place))) {
            let mut chunk = [b'a'; WIDTH];
            chunk[place] = byte;
            let bit = |is: bool| u32::from(is) << place;
            let special = bit(byte < 0x20 || byte == b'"' || byte == b'\\');
            assert_eq!([lanes::special(&chunk), plain_lanes::special(&chunk)], [special; 2]);
            let digits = [lanes::within(&chunk, b'0', b'9'), plain_lanes::within(&chunk, b'0', b'9')];
            assert_eq!(digits, [bit(byte.is_ascii_digit()); 2]);
        }
    }

    #[test]
    fn every_length_and_place_counts() {
        for length in 0..SHORT_BYTES + 40 {
            let text: String = (b'#'..b'[').cycle().take(length).map(char::from).collect();
            let mut out = "x".to_owned();
            append(&mut out, &text);
            assert_eq!(out, format!("x{text}"));
            assert!(same(&text, &out[1..]) && !same(&text, &out) && is_plain(&text));
            assert_eq!(line_end(text.as_bytes(), 0), length);
            for place in 0..length {
                let other = format!("{}\n{}", &text[..place], &text[place + 1..]);
                assert!(!same(&text, &other) && !is_plain(&other));
                assert_eq!([line_end(other.as_bytes(), 0), plain_end(other.as_bytes(), 0)], [place; 2]);
            }
        }
    }
}
