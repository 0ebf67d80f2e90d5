//! Reading and saving checkpoints. Each folder uses only those before it in this table.
//!
//! | Folder | Its job |
//! |---|---|
//! | `discover` | Which files of a folder hold the weights and the config |
//! | `decode` | The values of a logical tensor, from its stored parts |
//! | `layout` | Each vendor's convention for naming and describing those parts |
//! | `read` | [`Checkpoint`], and the same model under transformers' names |
//! | `write` | Sharding an output, filling it, and committing it atomically |

pub(crate) mod decode;
pub(crate) mod discover;
pub(crate) mod layout;
pub(crate) mod read;
pub(crate) mod write;

pub use decode::tensor_info::TensorInfo;
pub use layout::{Activations, KvCache, Layout};
pub use read::checkpoint::Checkpoint;
pub use read::transformers::TransformersModel;
pub use write::save::{TensorRef, save};
pub use write::target::{IfExists, Target};
