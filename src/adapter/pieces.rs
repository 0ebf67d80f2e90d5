//! Sorts a PEFT adapter's tensors into LoRA A/B pairs and full replacements (`modules_to_save`).

use std::collections::BTreeMap;

use super::config::{BY_PEFT, Piece, Site};
use crate::container::StoredTensor;
use crate::error::{Locate, Result, ensure, error};

/// The tensors of an adapter: full replacements, and low-rank updates.
pub(super) struct Pieces {
    /// Full replacements, by the name of the base tensor.
    pub whole: BTreeMap<String, StoredTensor>,
    pub updates: Vec<Update>,
}

/// One module's LoRA update, `up` × `down`: float matrices B `[out, rank]` and A `[rank, in]`.
pub(super) struct Update {
    pub site: Site,
    /// The name of the tensor that it updates, unless that is a stack of experts.
    pub weight: String,
    pub down: StoredTensor,
    pub up: StoredTensor,
}

impl Pieces {
    pub fn sort(tensors: impl Iterator<Item = StoredTensor>) -> Result<Self> {
        let mut whole = BTreeMap::new();
        let mut pairs = BTreeMap::<_, [_; 2]>::new();
        for stored in tensors {
            match Piece::of(&stored.part.name).in_tensor(&stored.part.name)? {
                Piece::LowRank { site, is_up } => {
                    pairs.entry(site).or_default()[usize::from(is_up)] = Some(stored);
                }
                Piece::Whole(name) => _ = whole.insert(name, stored),
                Piece::Original => {}
            }
        }
        ensure!(!whole.is_empty() || !pairs.is_empty(), InvalidFile, "holds no tensors");
        let update = |(site, pair): (Site, _)| {
            let module = site.module.clone();
            Update::new(site, pair).in_tensor(&module)
        };
        Ok(Self { whole, updates: pairs.into_iter().map(update).collect::<Result<_>>()? })
    }

    /// Whether the adapter replaces or updates any tensor whose name passes `test`.
    pub fn touch(&self, test: impl Fn(&str) -> bool) -> bool {
        self.whole
            .keys()
            .chain(self.updates.iter().map(|update| &update.weight))
            .any(|name| test(name))
    }

    pub fn retain(&mut self, test: impl Fn(&str) -> bool) {
        self.whole.retain(|name, _| test(name));
        self.updates.retain(|update| test(&update.weight));
    }

    /// Retargets the replacements and updates of the tensors that pass `test` to the tensor `to`.
    pub fn redirect(&mut self, test: impl Fn(&str) -> bool, to: &str) {
        let moved = self.whole.extract_if(.., |name, _| test(name)).last();
        self.whole.extend(moved.map(|(_, stored)| (to.to_owned(), stored)));
        for update in self.updates.iter_mut().filter(|update| test(&update.weight)) {
            update.weight = to.to_owned();
        }
    }
}

impl Update {
    fn new(site: Site, pair: [Option<StoredTensor>; 2]) -> Result<Self> {
        let [Some(down), Some(up)] = pair else {
            return Err(error!(InvalidFile, "has only one of a LoRA's two matrices, A and B"));
        };
        let first = &down.part;
        let second = &up.part;
        ensure!(first.shape.len() <= 2, Unsupported, "is the LoRA of a convolution{BY_PEFT}");
        let fit = match (&first.shape[..], &second.shape[..]) {
            ([rank, _], [_, same]) => rank == same && *rank > 0,
            _ => false,
        };
        ensure!(
            fit && first.dtype.is_dense_float() && second.dtype.is_dense_float(),
            InvalidFile,
            "its LoRA matrices, {} {:?} and {} {:?}, cannot be multiplied",
            second.dtype,
            second.shape,
            first.dtype,
            first.shape
        );
        Ok(Self { weight: format!("{}.weight", site.module), site, down, up })
    }

    pub fn inputs(&self) -> usize {
        self.down.part.shape[1]
    }

    pub fn outputs(&self) -> usize {
        self.up.part.shape[0]
    }

    /// The sum of the ranks of all matrices that it updates.
    pub fn total_rank(&self) -> usize {
        self.down.part.shape[0]
    }
}
