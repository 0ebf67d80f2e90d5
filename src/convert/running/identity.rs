//! Hashes that tell whether two plans write the same bytes, to resume a run or to share one among
//! processes.

use std::fmt::{self, Debug, Write};
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::checkpoint::write::manifest::Manifest;
use crate::convert::plan::Plan;

impl Plan<'_> {
    /// A hash of the plan that is the same on every machine that sees the source.
    pub(in crate::convert) fn identity(&self) -> u64 {
        *self.identity.get_or_init(|| {
            let mut hasher = DebugHasher::default();
            let Manifest { layout, items, model, .. } = &self.output.manifest;
            hasher.describe(&(env!("CARGO_PKG_VERSION"), &self.tasks, &self.output.slots));
            hasher.describe(&(layout, items, &model.config, model.activations, &model.scales));
            self.source.stamps().hash_portably(&mut hasher.0);
            self.given.hash(&mut hasher.0);
            hasher.describe(&self.importance_matrix());
            hasher.0.finish()
        })
    }

    /// A hash that also covers this machine's metadata of the source's files, and calibration.
    pub(in crate::convert) fn local_identity(&self) -> u64 {
        let mut hasher = DebugHasher::default();
        hasher.describe(&(self.identity(), &self.source.stamps()));
        #[cfg(feature = "model")]
        if let Some(calibrator) = &self.calibrator {
            // These are all that calibration is given beside the source.
            hasher.describe(&(calibrator.settings(), self.treatments()));
        }
        hasher.0.finish()
    }
}

#[derive(Default)]
struct DebugHasher(DefaultHasher);

impl DebugHasher {
    /// Hashes the `Debug` text, which covers every field, even those that are added later.
    fn describe(&mut self, value: &dyn Debug) {
        write!(self, "{value:?}").expect("hashing cannot fail");
    }
}

impl Write for DebugHasher {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.write(text.as_bytes());
        Ok(())
    }
}
