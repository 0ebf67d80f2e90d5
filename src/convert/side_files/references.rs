//! Collects the file names that a model's card, JSON configs and Python code refer to, so that
//! those files are copied too.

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
    /// Whatever may be a file's name in configs and code, and a `.py` for each imported module.
    loaded: HashSet<String>,
}

impl References {
    /// Records the references in a file that goes into the output.
    pub fn add(&mut self, path: &Path) {
        let is_card = path.ends_with(CARD_FILE);
        let is_code = has_extension(path, "py");
        let is_settings = has_extension(path, "json")
            && !VOCABULARY_FILES.iter().any(|name| path.ends_with(name));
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
            // Configs name a class as `module.Class`, or a pipeline's module alone.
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
            // A name without an extension would too easily match by chance.
            FileKind::Unknown => {
                path.extension().is_some() && self.loaded.contains(&file_name(path))
            }
            FileKind::NeededWithFolder => {
                path.parent().is_some_and(|folder| self.loaded.contains(&file_name(folder)))
            }
            FileKind::Unwanted => false,
        }
    }
}
