//! Hashes that tell whether two plans write the same bytes.

use std::fmt::{self, Debug, Write};
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::checkpoint::write::manifest::Manifest;
use crate::convert::plan::Plan;

impl Plan<'_> {
    /// It is the same on every machine that sees the source.
    pub(in crate::convert) fn identity(&self) -> u64 {
        *self.identity.get_or_init(|| {
            let mut hashing = Hashing::default();
            let Manifest { layout, items, model, .. } = &self.output.manifest;
            hashing.describe(&(env!("CARGO_PKG_VERSION"), &self.tasks, &self.output.slots));
            hashing.describe(&(layout, items, &model.config, model.activations, &model.scales));
            self.source.watch().hash_portably(&mut hashing.0);
            self.given.hash(&mut hashing.0);
            hashing.0.finish()
        })
    }

    /// It also covers all that this machine knows of the source's files, and calibration.
    pub(in crate::convert) fn local_identity(&self) -> u64 {
        let mut hashing = Hashing::default();
        hashing.describe(&(self.identity(), &self.source.watch()));
        #[cfg(feature = "model")]
        if let Some(calibrator) = &self.calibrator {
            // These are all that calibration is given beside the source.
            hashing.describe(&(calibrator, self.treatments(), crate::simd_level()));
        }
        hashing.0.finish()
    }
}

#[derive(Default)]
struct Hashing(DefaultHasher);

impl Hashing {
    /// A derived description leaves out no field, whichever are added.
    fn describe(&mut self, value: &dyn Debug) {
        write!(self, "{value:?}").expect("hashing cannot fail");
    }
}

impl Write for Hashing {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.write(text.as_bytes());
        Ok(())
    }
}
