//! Rounding and overflow modes of the encoder, and the noise of stochastic rounding.

/// Which neighbour a value between two codes becomes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rounding {
    /// The nearest; at a tie, the even significand. For `E8M0` that is the larger power of two.
    #[default]
    TiesToEven,
    /// The nearest; at a tie, the larger magnitude.
    TiesAway,
    /// The nearest; at a tie, the smaller magnitude, as in ggml's and ModelOpt's MXFP4.
    TiesTowardZero,
    /// The smaller magnitude.
    TowardZero,
    /// Toward positive infinity.
    Up,
    /// Toward negative infinity.
    Down,
    /// Either, with probability in proportion to nearness, so that the error averages to zero. The
    /// probability is rounded to 16 bits. What its block's scale clips is still clipped: under
    /// [`Rceil`](crate::ScaleRule::Rceil) nothing is.
    ///
    /// The choice depends on the value and the seed alone: give each scalar call a new seed.
    /// A [`Quantizer`](crate::Quantizer) derives one per element from the element's position.
    Stochastic {
        /// Any number. Neighbouring seeds give unrelated choices.
        seed: u64,
    },
}

/// What becomes of infinity, and of a value that rounds past the largest finite one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Overflow {
    /// The largest finite value of the same sign.
    #[default]
    Saturate,
    /// Infinity if the type has it, else NaN if it has that, else the largest value. As in
    /// IEEE 754, a finite value that is rounded toward zero never overflows.
    NonFinite,
}

impl Rounding {
    /// The rounding of the element at `position` in a tensor.
    pub(crate) const fn at(self, position: u64) -> Self {
        match self {
            Self::Stochastic { seed } => {
                // Even, so that a pair of elements shares a hash.
                Self::Stochastic { seed: (random_bits(seed) << 1).wrapping_add(position) }
            }
            _ => self,
        }
    }

    /// Whether a magnitude of `whole` steps and `fraction` / 2^64 of a step grows to the next.
    pub(super) const fn increments(self, negative: bool, whole: u64, fraction: u64) -> bool {
        const HALF: u64 = 1 << 63;
        match self {
            Self::TiesToEven => fraction > HALF - whole % 2,
            Self::TiesAway => fraction >= HALF,
            Self::TiesTowardZero => fraction > HALF,
            Self::TowardZero | Self::Up | Self::Down => fraction > 0 && !self.truncates(negative),
            Self::Stochastic { seed } => carries(fraction, noise(seed)),
        }
    }

    /// Whether values of this sign always lose magnitude.
    pub(crate) const fn truncates(self, negative: bool) -> bool {
        matches!((self, negative), (Self::TowardZero, _) | (Self::Up, true) | (Self::Down, false))
    }
}

/// Whether a fraction reaches 1 with the middle of the noise's interval added.
const fn carries(fraction: u64, noise: u16) -> bool {
    fraction.overflowing_add((noise as u64) << 48 | 1 << 47).1
}

pub(crate) const NOISE_STEP: u32 = 0x9E37_79B9;
/// Multipliers and the shifts after them, as found with Chris Wellons's hash prospector.
pub(crate) const NOISE_ROUNDS: [(u32, u32); 2] = [(0x21F0_AAAD, 15), (0x735A_2D97, 15)];

/// The key and the count of the hash that a `counter` takes its half of.
pub(crate) const fn noise_source(counter: u64) -> (u32, u32) {
    (random_bits(counter >> 33) as u32, (counter >> 1) as u32)
}

/// A counter hash in 32-bit arithmetic, which every vector unit has.
const fn noise(counter: u64) -> u16 {
    let (key, count) = noise_source(counter);
    let mut bits = count.wrapping_mul(NOISE_STEP);
    bits ^= bits >> 16 ^ key;
    let mut round = 0;
    while round < NOISE_ROUNDS.len() {
        bits = bits.wrapping_mul(NOISE_ROUNDS[round].0);
        bits ^= bits >> NOISE_ROUNDS[round].1;
        round += 1;
    }
    (bits >> (counter % 2 * 16)) as u16
}

/// Output number `counter` of the SplitMix64 generator.
pub(crate) const fn random_bits(counter: u64) -> u64 {
    let z = counter.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DRAWS: u64 = 1 << 16;

    fn draw(seed: u64, position: u64) -> u16 {
        let Rounding::Stochastic { seed } = Rounding::Stochastic { seed }.at(position) else {
            unreachable!()
        };
        noise(seed)
    }

    /// By chi-squared with 255 degrees of freedom. Each bound is missed once in 100,000 times.
    fn is_uniform(byte: impl Fn(u64) -> u16) -> bool {
        let mut counts = [0.0_f64; 256];
        (0..DRAWS).for_each(|index| counts[usize::from(byte(index))] += 1.0);
        let expected = DRAWS as f64 / 256.0;
        (170.0..364.0).contains(
            &counts.iter().map(|count| (count - expected).powi(2) / expected).sum::<f64>(),
        )
    }

    fn are_independent(pair: impl Fn(u64) -> [u16; 2]) -> bool {
        is_uniform(|index| pair(index).iter().fold(0, |byte, noise| byte << 4 | noise >> 12))
    }

    #[test]
    fn noise_is_uniform_and_independent_along_rows_columns_and_seeds() {
        for stride in (0..40).map(|bits| 1 << bits).chain([3, 960, 11008]) {
            let along = |index| draw(5, index * stride);
            assert!(is_uniform(|index| along(index) >> 8), "high bytes, {stride} apart");
            assert!(is_uniform(|index| along(index) & 0xFF), "low bytes, {stride} apart");
            assert!(are_independent(|index| [along(2 * index), along(2 * index + 1)]), "{stride}");
            assert!(are_independent(|index| [draw(5, index), draw(5 + stride, index)]), "{stride}");
            // As scalar calls are seeded.
            assert!(
                are_independent(|index| [0, 1].map(|next| noise((2 * index + next) * stride))),
                "{stride}"
            );
        }
        assert!(are_independent(|step| [draw(2 * step, 7), draw(2 * step + 1, 7)]));
    }

    #[test]
    fn the_chance_of_going_up_is_the_fraction_in_16_bits() {
        for fraction in [0, 1 << 46, 3 << 46, 1 << 63, 0x1234_5678_9ABC_DEF0, u64::MAX] {
            let ups = (0..=u16::MAX).filter(|&noise| carries(fraction, noise)).count();
            assert_eq!(ups as f64, (fraction as f64 / (1_u64 << 48) as f64).round());
        }
    }
}
