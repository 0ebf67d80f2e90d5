//! Run-time choice of the SIMD instruction set. Every kernel is a method of [`Backend`].

use std::sync::LazyLock;

use fearless_simd::Level;

/// An instruction set that this processor has, or the scalar reference.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backend {
    pub(super) name: &'static str,
    pub(super) level: Option<Level>,
}

impl Backend {
    /// The best backend, unless `MICROSCALE_SIMD` names a lower one.
    pub fn current() -> Self {
        static CURRENT: LazyLock<Backend> = LazyLock::new(|| {
            let wanted = std::env::var("MICROSCALE_SIMD").unwrap_or_default();
            let named = Backend::available().find(|found| found.name.eq_ignore_ascii_case(&wanted));
            named.or(Backend::available().next()).unwrap_or(Backend::SCALAR)
        });
        *CURRENT
    }

    pub(super) const SCALAR: Self = Self { name: "scalar", level: None };

    /// All backends that this processor has, the best first.
    pub(super) fn available() -> impl Iterator<Item = Self> {
        let levels = [
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            ("avx512", Level::new().as_avx512().map(Level::Avx512)),
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            ("avx2", Level::new().as_avx2().map(Level::Avx2)),
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            ("sse4.2", Level::new().as_sse4_2().map(Level::Sse4_2)),
            #[cfg(target_arch = "aarch64")]
            ("neon", Level::new().as_neon().map(Level::Neon)),
            ("baseline", Some(Level::baseline())),
        ];
        let present = levels.into_iter().filter(|(_, level)| level.is_some());
        present.map(|(name, level)| Self { name, level }).chain([Self::SCALAR])
    }

    /// Runs plain loops on this instruction set, if the closure is `#[inline(always)]`.
    #[inline(always)]
    pub fn vectorized<R>(self, work: impl FnOnce() -> R) -> R {
        fearless_simd::dispatch!(self.vector_level(), _ => work())
    }

    /// Asks for the memory that lies `distance` bytes past some values, which need not exist.
    #[inline(always)]
    pub fn prefetch_past<T>(values: &[T], distance: usize) {
        fearless_simd::dispatch!(Level::baseline(), simd => {
            for line in 0..size_of_val(values) / 64 + 1 {
                super::intrinsics::prefetch(simd, values, distance + 64 * line);
            }
        });
    }

    /// The level for kernels that have no scalar twin.
    pub fn vector_level(self) -> Level {
        self.level.unwrap_or(Level::baseline())
    }
}

/// The instruction set in use: `avx512`, `avx2`, `sse4.2`, `neon`, `baseline` or `scalar`.
///
/// It is the best that the processor has. For benchmarks and bug reports, set the environment
/// variable `MICROSCALE_SIMD` to a lower one before the first call into this crate; a value that
/// names no available level has no effect.
///
/// ```
/// assert!(!microscale::simd_level().is_empty());
/// ```
pub fn simd_level() -> &'static str {
    Backend::current().name
}
