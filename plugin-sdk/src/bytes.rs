//! Searches, compares and copies short runs of bytes, sixteen at a time. The standard library would
//! call a function for each, which in WebAssembly goes byte by byte, or out to the host.
#![allow(unsafe_code)]

use std::cmp::Ordering;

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
        // With that bit flipped, a quote comes right after the control characters.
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
            let above =
                _mm_sub_epi8(_mm_loadu_si128(bytes.as_ptr().cast()), _mm_set1_epi8(low as i8));
            let capped = _mm_min_epu8(above, _mm_set1_epi8((high - low) as i8));
            _mm_movemask_epi8(_mm_cmpeq_epi8(capped, above)) as u32
        }
    }

    #[inline(always)]
    pub fn special(bytes: &[u8; 16]) -> u32 {
        // SAFETY: as above.
        unsafe {
            let bytes = _mm_loadu_si128(bytes.as_ptr().cast());
            let flipped = _mm_xor_si128(bytes, _mm_set1_epi8(2));
            let low = _mm_cmpeq_epi8(_mm_min_epu8(flipped, _mm_set1_epi8(0x20)), flipped);
            let backslash = _mm_cmpeq_epi8(bytes, _mm_set1_epi8(b'\\' as i8));
            _mm_movemask_epi8(_mm_or_si128(low, backslash)) as u32
        }
    }
}

#[cfg(not(any(
    target_arch = "x86_64",
    all(target_arch = "wasm32", target_feature = "simd128")
)))]
use self::plain_lanes as lanes;

/// Eight at a time, where there is no SIMD.
#[cfg(any(test, not(any(target_arch = "x86_64", target_feature = "simd128"))))]
mod plain_lanes {
    const ONES: u64 = u64::MAX / 255;
    const HIGH: u64 = ONES * 0x80;

    #[inline(always)]
    fn gather(bytes: &[u8; 16], flags: impl Fn(u64) -> u64) -> u32 {
        let all = u128::from_le_bytes(*bytes);
        let bits = |word: u64| {
            (((flags(word) & HIGH) >> 7).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u32
        };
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

/// The bit mask that `found` gives for the sixteen bytes at `at`, if that many remain.
#[inline(always)]
fn bits(bytes: &[u8], at: usize, found: impl Fn(&[u8; WIDTH]) -> u32) -> Option<u32> {
    bytes.get(at..)?.first_chunk().map(found)
}

/// The offset of the first match from `at` on, or else the end. `found` tests sixteen bytes, and
/// `is` makes the same test on one.
#[inline(always)]
fn find(
    bytes: &[u8],
    mut at: usize,
    found: impl Fn(&[u8; WIDTH]) -> u32,
    is: impl Fn(u8) -> bool,
) -> usize {
    while let Some(bits) = bits(bytes, at, &found) {
        if bits != 0 {
            return at + bits.trailing_zeros() as usize;
        }
        at += WIDTH;
    }
    while bytes.get(at).is_some_and(|byte| !is(*byte)) {
        at += 1;
    }
    at
}

/// Like [`plain_end`], if the end is within 48 bytes and not among the last few of `bytes`. It has no
/// loop, because a plugin checks its deadline on each turn of one.
#[inline(always)]
pub fn short_plain_end(bytes: &[u8], at: usize) -> Option<usize> {
    let offset = |at: usize, bits: u32| Some(at + bits.trailing_zeros() as usize);
    match bits(bytes, at, lanes::special)? {
        0 => match bits(bytes, at + WIDTH, lanes::special)? {
            0 => offset(
                at + 2 * WIDTH,
                bits(bytes, at + 2 * WIDTH, lanes::special).filter(|mask| *mask != 0)?,
            ),
            bits => offset(at + WIDTH, bits),
        },
        bits => offset(at, bits),
    }
}

/// Like [`digits_end`], if the end is within 16 bytes and that many remain.
#[inline(always)]
pub fn short_digits_end(bytes: &[u8], at: usize) -> Option<usize> {
    let others = bits(bytes, at, |chunk| lanes::within(chunk, b'0', b'9') ^ 0xffff)?;
    (others != 0).then(|| at + others.trailing_zeros() as usize)
}

/// The end of the bytes from `at` that need no escape in a JSON string.
#[inline(always)]
pub fn plain_end(bytes: &[u8], at: usize) -> usize {
    find(bytes, at, lanes::special, |byte| matches!(byte, 0..0x20 | b'"' | b'\\'))
}

/// The end of the digits from `at`.
#[inline(always)]
pub fn digits_end(bytes: &[u8], at: usize) -> usize {
    find(
        bytes,
        at,
        |chunk| lanes::within(chunk, b'0', b'9') ^ 0xffff,
        |byte| !byte.is_ascii_digit(),
    )
}

/// The offset of the next `wanted` byte, or the end.
#[inline(always)]
pub fn find_ascii(bytes: &[u8], at: usize, wanted: u8) -> usize {
    find(bytes, at, |chunk| lanes::within(chunk, wanted, wanted), |byte| byte == wanted)
}

/// The next line feed, or the end.
#[inline(never)]
pub fn line_end(bytes: &[u8], mut at: usize) -> usize {
    let feeds = |chunk: &[u8; WIDTH]| lanes::within(chunk, b'\n', b'\n');
    while let Some(block) = bytes.get(at..).and_then(<[u8]>::first_chunk::<64>) {
        let part = |index: usize| u64::from(feeds(&block.as_chunks().0[index])) << (index * WIDTH);
        match part(0) | part(1) | part(2) | part(3) {
            0 => at += 64,
            bits => return at + bits.trailing_zeros() as usize,
        }
    }
    find(bytes, at, feeds, |byte| byte == b'\n')
}

/// Whether the text needs no escape in a JSON string.
#[inline(always)]
pub fn is_plain(text: &str) -> bool {
    let bytes = text.as_bytes();
    let words = match bytes.len() {
        4..8 => [half(bytes.first_chunk()) | half(bytes.last_chunk()) << 32; 2],
        8..=WIDTH => [word(bytes.first_chunk()), word(bytes.last_chunk())],
        _ => return is_plain_of_any_length(bytes),
    };
    lanes::special(&(u128::from(words[0]) | u128::from(words[1]) << 64).to_le_bytes()) == 0
}

#[inline(never)]
fn is_plain_of_any_length(bytes: &[u8]) -> bool {
    match bytes.last_chunk() {
        Some(last) => {
            lanes::special(last) == 0
                && bytes.as_chunks().0.iter().all(|chunk| lanes::special(chunk) == 0)
        }
        None => plain_end(bytes, 0) == bytes.len(),
    }
}

#[inline(always)]
fn word(bytes: Option<&[u8; 8]>) -> u64 {
    bytes.map_or(0, |word| u64::from_le_bytes(*word))
}

#[inline(always)]
fn half(bytes: Option<&[u8; 4]>) -> u64 {
    bytes.map_or(0, |half| u32::from_le_bytes(*half).into())
}

/// A faster `==`.
#[inline(always)]
pub fn same(one: impl AsRef<[u8]>, other: impl AsRef<[u8]>) -> bool {
    let (one, other) = (one.as_ref(), other.as_ref());
    one.len() == other.len() && same_of_one_length(one, other)
}

#[inline(always)]
fn same_of_one_length(one: &[u8], other: &[u8]) -> bool {
    match one.len() {
        8..=WIDTH => {
            word(one.first_chunk()) == word(other.first_chunk())
                && word(one.last_chunk()) == word(other.last_chunk())
        }
        4..8 => {
            half(one.first_chunk()) == half(other.first_chunk())
                && half(one.last_chunk()) == half(other.last_chunk())
        }
        0..4 => {
            one.first() == other.first() && one.get(1) == other.get(1) && one.get(2) == other.get(2)
        }
        _ => same_words(one, other),
    }
}

#[inline(never)]
fn same_words(one: &[u8], other: &[u8]) -> bool {
    let mut words = one.as_chunks().0.iter().zip(other.as_chunks().0);
    words.all(|(one, other)| word(Some(one)) == word(Some(other)))
        && word(one.last_chunk()) == word(other.last_chunk())
}

/// A faster `cmp`.
#[inline]
pub fn compare(mut one: &[u8], mut other: &[u8]) -> Ordering {
    while let (Some((ours, our_rest)), Some((theirs, their_rest))) =
        (one.split_first_chunk::<8>(), other.split_first_chunk())
    {
        if word(Some(ours)) != word(Some(theirs)) {
            return u64::from_be_bytes(*ours).cmp(&u64::from_be_bytes(*theirs));
        }
        (one, other) = (our_rest, their_rest);
    }
    let common = one.len().min(other.len());
    // The two halves overlap, as do the three bytes.
    let number = |bytes: &[u8]| match &bytes[..common] {
        [] => 0,
        bytes @ ([_] | [_, _] | [_, _, _]) => {
            u64::from(bytes[0]) << 16
                | u64::from(bytes[common / 2]) << 8
                | u64::from(bytes[common - 1])
        }
        bytes => (half(bytes.first_chunk()) | half(bytes.last_chunk()) << 32).swap_bytes(),
    };
    (number(one), one.len()).cmp(&(number(other), other.len()))
}

/// The offset after `wanted`, if the bytes at `at` begin with it.
#[inline(always)]
pub fn after(bytes: &[u8], at: usize, wanted: &str) -> Option<usize> {
    let end = at + wanted.len();
    same_of_one_length(wanted.as_bytes(), bytes.get(at..end)?).then_some(end)
}

/// A faster `push_str`.
#[inline(always)]
pub fn append(out: &mut String, text: &str) {
    append_all(out, [Part::Text(text)]);
}

/// A faster `extend_from_slice`.
#[inline(always)]
pub fn append_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    out.reserve(bytes.len());
    // SAFETY: there is room for the bytes, which lie elsewhere.
    unsafe {
        copy(bytes.as_ptr(), out.as_mut_ptr().add(out.len()), bytes.len());
        out.set_len(out.len() + bytes.len());
    }
}

/// A text for [`append_all`].
#[derive(Clone, Copy)]
pub enum Part<'t> {
    /// Its length is known to the compiler.
    Fixed(&'static str),
    /// It has any length.
    Text(&'t str),
}

/// Appends the parts, and checks only once for room.
#[inline(always)]
pub fn append_all<const N: usize>(out: &mut String, parts: [Part; N]) {
    let mut length = 0;
    for Part::Fixed(text) | Part::Text(text) in parts {
        length += text.len();
    }
    out.reserve(length);
    // SAFETY: there is room for the parts, which lie elsewhere, and each of which is UTF-8.
    unsafe {
        let bytes = out.as_mut_vec();
        let mut to = bytes.as_mut_ptr().add(bytes.len());
        for part @ (Part::Fixed(text) | Part::Text(text)) in parts {
            match part {
                Part::Fixed(_) => to.copy_from_nonoverlapping(text.as_ptr(), text.len()),
                Part::Text(_) => copy(text.as_ptr(), to, text.len()),
            }
            to = to.add(text.len());
        }
        bytes.set_len(bytes.len() + length);
    }
}

/// # Safety
///
/// As for `copy_nonoverlapping`.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: both ends lie within the first `length` bytes, and together they cover those.
    unsafe {
        match length {
            4..8 => copy_ends::<u32, 1>(from, to, length),
            8..=WIDTH => copy_ends::<u64, 1>(from, to, length),
            _ => copy_any(from, to, length),
        }
    }
}

/// # Safety
///
/// As for `copy_nonoverlapping`.
#[inline(never)]
unsafe fn copy_any(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: as in `copy`.
    unsafe {
        match length {
            0 => {}
            1 => copy_ends::<u8, 1>(from, to, length),
            2..4 => copy_ends::<u16, 1>(from, to, length),
            WIDTH..=32 => copy_ends::<Lane, 1>(from, to, length),
            33..=64 => copy_ends::<Lane, 2>(from, to, length),
            65..=128 => copy_ends::<Lane, 4>(from, to, length),
            129..=SHORT_BYTES => copy_ends::<Lane, 8>(from, to, length),
            _ => to.copy_from_nonoverlapping(from, length),
        }
    }
}

/// # Safety
///
/// As for `copy_nonoverlapping`, and `length` must cover at least `COUNT` units.
#[inline(always)]
unsafe fn copy_ends<Unit, const COUNT: usize>(from: *const u8, to: *mut u8, length: usize) {
    for index in 0..COUNT {
        for at in [index * size_of::<Unit>(), length - (index + 1) * size_of::<Unit>()] {
            // SAFETY: the unit lies within the first `length` bytes.
            unsafe {
                to.add(at)
                    .cast::<Unit>()
                    .write_unaligned(from.add(at).cast::<Unit>().read_unaligned())
            }
        }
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
        for (byte, offset) in
            (0..=u8::MAX).flat_map(|byte| (0..WIDTH).map(move |offset| (byte, offset)))
        {
            let mut chunk = [b'a'; WIDTH];
            chunk[offset] = byte;
            let bit = |is: bool| u32::from(is) << offset;
            let special = bit(byte < 0x20 || byte == b'"' || byte == b'\\');
            assert_eq!([lanes::special(&chunk), plain_lanes::special(&chunk)], [special; 2]);
            let digits =
                [lanes::within(&chunk, b'0', b'9'), plain_lanes::within(&chunk, b'0', b'9')];
            assert_eq!(digits, [bit(byte.is_ascii_digit()); 2]);
        }
    }

    proptest::proptest! {
        #[test]
        fn bytes_compare_as_slices_do(
            shared in 0..20_usize,
            ends in [(); 2].map(|()| proptest::collection::vec(0..3_u8, 0..10)),
        ) {
            let [one, other] = ends.map(|end| [vec![1; shared], end].concat());
            assert_eq!(compare(&one, &other), one.cmp(&other));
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
            for offset in 0..length {
                let other = format!("{}\n{}", &text[..offset], &text[offset + 1..]);
                assert!(!same(&text, &other) && !is_plain(&other));
                assert_eq!(
                    [line_end(other.as_bytes(), 0), plain_end(other.as_bytes(), 0)],
                    [offset; 2]
                );
            }
        }
    }
}
