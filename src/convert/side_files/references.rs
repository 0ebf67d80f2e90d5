//! The files that a model's card, settings and code refer to.

use std::collections::HashSet;
use std::path::Path;

use percent_encoding::percent_decode_str;

use crate::checkpoint::discover::file_kinds::{FileKind, VOCABULARY_FILES};
use crate::checkpoint::discover::json::{MAX_CONFIG, read_bytes};
use crate::checkpoint::discover::names::CARD_FILE;
use crate::checkpoint::discover::paths::{file_name, has_extension};

#[derive(Default)]
pub(super) struct References {
    /// Whatever may be a file's name in the card.
    linked: HashSet<String>,
    /// The same in settings and code, with a `.py` for each module that they import.
    loaded: HashSet<String>,
}

impl References {
    /// Notes those of a file that goes into the output.
    pub fn add(&mut self, path: &Path) {
        let is_card = path.ends_with(CARD_FILE);
        let is_code = has_extension(path, "py");
        let is_settings =
            has_extension(path, "json") && !VOCABULARY_FILES.iter().any(|own| path.ends_with(own));
        if !(is_card || is_code || is_settings) {
            return;
        }
        let bytes = read_bytes(path, MAX_CONFIG).unwrap_or_default();
        for line in String::from_utf8_lossy(&bytes).lines() {
            let names = line.split(|c: char| !c.is_alphanumeric() && !"_-.%".contains(c));
            if is_card {
                let decoded = |name| percent_decode_str(name).decode_utf8_lossy().into_owned();
                self.linked.extend(names.map(decoded));
                continue;
            }
            // Settings name a class as `module.Class`, or a pipeline's module alone.
            let imports = is_settings || line.split_whitespace().any(|word| word == "import");
            for name in names {
                let modules = name.split('.').filter(|_| imports);
                self.loaded.extend(modules.map(|module| format!("{module}.py")));
                self.loaded.insert(name.to_owned());
            }
        }
    }

    pub fn need(&self, path: &Path, kind: FileKind) -> bool {
        match kind {
            FileKind::Needed => true,
            FileKind::Illustration => self.linked.contains(&file_name(path)),
            // A plain word is too easily met by chance.
            FileKind::Unknown => {
                path.extension().is_some() && self.loaded.contains(&file_name(path))
            }
            FileKind::OfFolder => {
                path.parent().is_some_and(|own| self.loaded.contains(&file_name(own)))
            }
            FileKind::Unwanted => false,
        }
    }
}
