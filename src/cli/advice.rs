//! The library's errors, with its options under the names that our users know them by.

use crate::Error;
use crate::remedy::Remedy;

pub(super) fn with_flags(error: &Error) -> String {
    let flag = |remedy| match remedy {
        Remedy::Replace => "--force",
        Remedy::Resume => "--resume",
        Remedy::KeepDense => "--keep",
        Remedy::FloorRule => "--scale-rule floor",
        Remedy::NativeLayout => "--layout native",
        Remedy::Calibrate => "--calibrate FILE",
    };
    error.message(flag).to_string()
}

pub fn with_keywords(error: &Error) -> String {
    let keyword = |remedy| match remedy {
        Remedy::Replace => "force=True",
        Remedy::Resume => "resume=True",
        Remedy::KeepDense => "keep=",
        Remedy::FloorRule => "scale_rule='floor'",
        Remedy::NativeLayout => "layout='native'",
        Remedy::Calibrate => "calibrate=",
    };
    error.message(keyword).to_string()
}
