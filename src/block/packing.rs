//! Scalar bit packing of codes, as one LSB-first stream. Eight codes of `bits` bits fill `bits`
//! bytes.

/// Packs one code per byte of `codes`, whose length is a multiple of eight.
pub(crate) fn pack(bits: u32, codes: &[u8], packed: &mut [u8]) {
    for (codes, bytes) in codes.chunks_exact(8).zip(packed.chunks_exact_mut(bits as usize)) {
        let word = codes.iter().rfold(0, |word, &code| word << bits | u64::from(code));
        bytes.copy_from_slice(&word.to_le_bytes()[..bytes.len()]);
    }
}

/// Unpacks the first `codes.len()` codes, one to a byte.
pub(crate) fn unpack(bits: u32, packed: &[u8], codes: &mut [u8]) {
    for (codes, bytes) in codes.chunks_mut(8).zip(packed.chunks(bits as usize)) {
        let mut word = bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        for code in codes {
            *code = (word % (1 << bits)) as u8;
            word >>= bits;
        }
    }
}
