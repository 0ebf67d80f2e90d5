//! Rounding and overflow modes of the encoder, and the SplitMix64 noise of stochastic rounding.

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
    /// Either, with probability in proportion to nearness, so that the error averages to zero.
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
                Self::Stochastic { seed: random_bits(seed).wrapping_add(position) }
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
            Self::Stochastic { seed } => fraction > random_bits(seed),
        }
    }

    /// Whether values of this sign always lose magnitude.
    pub(crate) const fn truncates(self, negative: bool) -> bool {
        matches!((self, negative), (Self::TowardZero, _) | (Self::Up, true) | (Self::Down, false))
    }
}

pub(crate) struct MixRound {
    pub shift: u32,
    pub multiplier: u64,
}

pub(crate) const SPLIT_MIX_STEP: u64 = 0x9E37_79B9_7F4A_7C15;
pub(crate) const SPLIT_MIX: [MixRound; 2] = [
    MixRound { shift: 30, multiplier: 0xBF58_476D_1CE4_E5B9 },
    MixRound { shift: 27, multiplier: 0x94D0_49BB_1331_11EB },
];

/// Output number `counter` of the SplitMix64 generator.
pub(crate) const fn random_bits(counter: u64) -> u64 {
    let [first, second] = SPLIT_MIX;
    let z = counter.wrapping_add(1).wrapping_mul(SPLIT_MIX_STEP);
    let z = (z ^ (z >> first.shift)).wrapping_mul(first.multiplier);
    let z = (z ^ (z >> second.shift)).wrapping_mul(second.multiplier);
    z ^ (z >> 31)
}
