//! The option that would mend a failure.

/// Each caller has its own name for it: Rust, the command line and Python.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Remedy {
    Replace,
    Resume,
    KeepDense,
    FloorRule,
    NativeLayout,
    Calibrate,
}

impl Remedy {
    pub fn in_rust(self) -> &'static str {
        match self {
            Self::Replace => "IfExists::Replace",
            Self::Resume => "Target::resumable",
            Self::KeepDense => "Recipe::keep",
            Self::FloorRule => "ScaleRule::Floor",
            Self::NativeLayout => "Layout::NATIVE",
            Self::Calibrate => "Recipe::calibration",
        }
    }

    /// What it does, to follow its name.
    pub fn effect(self) -> &'static str {
        match self {
            Self::Replace => "replaces it",
            Self::Resume => "goes on from it",
            Self::KeepDense => "leaves it dense",
            Self::FloorRule => "never rounds a scale up",
            Self::NativeLayout => "holds any model",
            Self::Calibrate => "measures them",
        }
    }
}
