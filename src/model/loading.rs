//! Choosing the runner of a model: our own forward pass, or transformers where the Python package has
//! registered it.

use std::sync::OnceLock;

use super::network::Network;
use super::reader::Reader;
use super::runner::Runner;
use crate::checkpoint::{Activations, Checkpoint};
use crate::error::{ErrorKind, Locate, Result, error};

/// How to get the runner that has every family.
pub const INSTALL: &str = "in microscale's checkout, run: pip install '.[torch]'";

type Load = fn(Reader, &RunnerOptions) -> Result<Box<dyn Runner>>;

static TRANSFORMERS: OnceLock<Load> = OnceLock::new();

/// Makes transformers available for the rest of the process.
pub fn register(load: Load) {
    _ = TRANSFORMERS.set(load);
}

pub(crate) fn has_transformers() -> bool {
    TRANSFORMERS.get().is_some()
}

/// Options that only transformers has. Either of them chooses it.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
pub struct RunnerOptions {
    /// Run the model in transformers, on cpu, cuda, cuda:N or mps (the Python package's command) [default: only families that the built-in forward pass lacks, on a GPU if there is one]
    #[cfg_attr(feature = "cli", arg(long, value_name = "D"))]
    pub device: Option<String>,
    /// Let transformers run the Python files that come with the model
    #[cfg_attr(feature = "cli", arg(long))]
    pub trust_remote_code: bool,
}

impl RunnerOptions {
    pub(crate) fn need_transformers(&self, checkpoint: &Checkpoint) -> bool {
        *self != Self::default()
            || Reader::new(checkpoint, Activations::Dynamic).and_then(Network::new).is_err()
    }

    /// What loads all of these models with one kind of runner, so that they can be compared.
    pub(super) fn loader(
        &self,
        readers: &[&Reader],
    ) -> Result<impl Fn(Reader) -> Result<Box<dyn Runner>> + use<'_>> {
        let builtin = match *self == Self::default() {
            true => readers.iter().try_for_each(|&reader| Network::new(reader.clone()).map(drop)),
            false => {
                Err(error!(Unsupported, "this binary has no devices, and runs no remote code"))
            }
        };
        let load: Load = match builtin {
            Ok(()) => |reader, _| Ok(Box::new(Network::new(reader)?)),
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let advice =
                    format!("; `python -m microscale` runs the model in transformers: {INSTALL}");
                *TRANSFORMERS.get().ok_or_else(|| error.wrap_message("", &advice))?
            }
            Err(error) => return Err(error),
        };
        Ok(move |reader: Reader| {
            let path = reader.checkpoint.path().to_owned();
            load(reader, self).in_file(&path)
        })
    }
}
