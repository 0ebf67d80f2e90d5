//! The byte ranges of one tensor's codes, scales and global scales in an output shard. `shards`
//! assigns them, and `Writer` fills them.

use crate::checkpoint::decode::blocks::{GlobalScaleForm, Packing};
use crate::checkpoint::layout::ScaleOrder;
use crate::container::{Dtype, Scalar};
use crate::tensor::Format;

/// The byte range of one stored tensor in its file.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    pub offset: u64,
    pub bytes: u64,
}

/// The byte ranges of the stored tensors that make up one dense or quantized tensor.
#[derive(Clone, Debug)]
pub(crate) struct Slots {
    /// The index of the shard that holds all of them.
    pub(super) file: u32,
    pub(super) dtype: Dtype,
    pub(super) elements: Slot,
    /// `None` for dense tensors, and where scales are interleaved with the codes, as in GGUF.
    pub(super) scales: Option<Slot>,
    pub(super) global_scales: Option<(Slot, GlobalScaleForm)>,
    pub(super) blocks: Option<BlockRows>,
}

/// The format, matrix shape and storage order of a quantized tensor.
#[derive(Clone, Copy, Debug)]
pub(super) struct BlockRows {
    pub format: Format,
    pub rows: usize,
    pub row_len: usize,
    pub packing: Packing,
    pub scale_order: ScaleOrder,
}

impl Slots {
    /// A placeholder for a tensor that is not yet assigned to a shard.
    pub(super) const UNPLACED: Self = Self {
        file: 0,
        dtype: Dtype::Scalar(Scalar::U8),
        elements: Slot { offset: 0, bytes: 0 },
        scales: None,
        global_scales: None,
        blocks: None,
    };

    pub(super) fn block_rows(&self) -> BlockRows {
        self.blocks.expect("it was planned as blocks")
    }

    /// Rounds newly quantized blocks to the nearest ones that this tensor's packing can store.
    pub fn round_to_fit(&self, elements: &mut [u8], scales: &mut [u8]) {
        self.blocks.inspect(|blocks| blocks.packing.round_to_fit(blocks.format, elements, scales));
    }

    /// The dtype that the elements are stored in.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The total size of the elements, scales and global scales.
    pub fn bytes(&self) -> u64 {
        let parts = [Some(self.elements), self.scales, self.global_scales.map(|(slot, _)| slot)];
        parts.iter().flatten().map(|slot| slot.bytes).sum()
    }

    /// Whether the stored global scales multiply or divide; `None` if none are stored.
    pub fn global_scale_form(&self) -> Option<GlobalScaleForm> {
        self.global_scales.map(|(_, form)| form)
    }

    /// The number of global scales, each of which covers an equal part of the tensor.
    pub fn global_scale_count(&self) -> usize {
        self.global_scales.map_or(1, |(slot, _)| slot.bytes as usize / size_of::<f32>())
    }
}
