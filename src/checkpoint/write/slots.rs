//! Where the bytes of one tensor go.

use crate::checkpoint::decode::blocks::{GlobalScaleForm, Packing};
use crate::checkpoint::layout::ScaleOrder;
use crate::container::{Dtype, Scalar};
use crate::tensor::Format;

/// The place of one stored tensor.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    pub offset: u64,
    pub bytes: u64,
}

/// The places of an item's parts.
#[derive(Clone, Debug)]
pub(crate) struct Slots {
    /// Which shard holds them all.
    pub(super) file: u32,
    pub(super) dtype: Dtype,
    pub(super) elements: Slot,
    /// Blocks that have none keep their scales among their elements.
    pub(super) scales: Option<Slot>,
    pub(super) global_scales: Option<(Slot, GlobalScaleForm)>,
    pub(super) blocks: Option<BlockRows>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct BlockRows {
    pub format: Format,
    pub rows: usize,
    pub row_len: usize,
    pub packing: Packing,
    pub scale_order: ScaleOrder,
}

impl Slots {
    /// Room for nothing.
    pub(super) const UNPLACED: Self = Self {
        file: 0,
        dtype: Dtype::Scalar(Scalar::U8),
        elements: Slot { offset: 0, bytes: 0 },
        scales: None,
        global_scales: None,
        blocks: None,
    };

    pub fn format(&self) -> Option<Format> {
        self.blocks.map(|blocks| blocks.format)
    }

    pub(super) fn block_rows(&self) -> BlockRows {
        self.blocks.expect("it was planned as blocks")
    }

    /// Rounds new blocks to the nearest that can be stored here.
    pub fn round_to_fit(&self, elements: &mut [u8], scales: &mut [u8]) {
        self.blocks.inspect(|blocks| blocks.packing.round_to_fit(blocks.format, elements, scales));
    }

    /// The type that the elements are stored in.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The size of all parts.
    pub fn bytes(&self) -> u64 {
        let parts = [Some(self.elements), self.scales, self.global_scales.map(|(slot, _)| slot)];
        parts.iter().flatten().map(|slot| slot.bytes).sum()
    }

    /// What the numbers mean that are stored for the global scales, if there is a place for any.
    pub fn global_scale_form(&self) -> Option<GlobalScaleForm> {
        self.global_scales.map(|(_, role)| role)
    }

    /// The equal parts of the tensor that have a global scale each.
    pub fn global_scale_count(&self) -> usize {
        self.global_scales.map_or(1, |(slot, _)| slot.bytes as usize / size_of::<f32>())
    }
}
