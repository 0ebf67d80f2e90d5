//! Rewrites the Rust options that an error suggests as command-line flags or Python keywords.

use crate::Error;

/// Each option that an error may suggest: in Rust, as a flag, and as a keyword.
const OPTIONS: [[&str; 3]; 8] = [
    ["Filter::new", "--filter", "filter="],
    ["IfExists::Replace", "--force", "force=True"],
    ["Target::resumable", "--resume", "resume=True"],
    ["Recipe::keep", "--keep", "keep="],
    ["ScaleRule::Floor", "--scale-rule floor", "scale_rule='floor'"],
    ["Layout::NATIVE", "--layout native", "layout='native'"],
    ["Recipe::calibration", "--calibrate FILE", "calibrate="],
    ["Recipe::importance_matrix", "--imatrix FILE", "imatrix="],
];

pub(super) fn with_flags(error: &Error) -> String {
    OPTIONS.iter().fold(error.to_string(), |text, [rust, flag, _]| text.replace(rust, flag))
}

pub fn with_keywords(error: &Error) -> String {
    OPTIONS.iter().fold(error.to_string(), |text, [rust, _, keyword]| text.replace(rust, keyword))
}
