//! Reads every value of a checkpoint for `check`, to gather [`Statistics`] and to find NaNs,
//! invalid codes, and implausible scales or global scales.

use ndarray::ArrayD;

use super::statistics::{PLAUSIBLE, Statistics};
use super::{Finding, FindingCode};
use crate::block::{NVFP4_RANGE, TensorFactor};
use crate::checkpoint::decode::blocks::Blocks;
use crate::checkpoint::decode::scalars::{first_non_finite, with_float};
use crate::checkpoint::{Checkpoint, TensorInfo};
use crate::container::StoredTensor;
use crate::convert::jobs::in_order;
use crate::convert::scratch::{Buffered, Floats};
use crate::element::{FloatSlice, FloatSliceMut};
use crate::error::{ErrorKind, Result};
use crate::kernel::Backend;
use crate::progress::Monitor;
use crate::region::Region;

/// The number of values that count as a block in a scheme that is not MX or NVFP4.
const RUN_LEN: usize = 128;

pub(super) fn tensors(checkpoint: &Checkpoint, monitor: &Monitor<'_>) -> Result<Vec<Finding>> {
    let (decodable, foreign): (Vec<_>, Vec<_>) =
        checkpoint.tensors().iter().partition(|info| info.check_decodable().is_ok());
    let lens = decodable.iter().map(|info| info.shape().iter().product::<usize>() as u64);
    monitor.start("checking", lens.sum())?;
    let mut findings = scan(decodable.iter().copied(), |len| monitor.advance(len))?;
    for info in decodable {
        findings.extend(absurd_tile_scales(info)?);
    }
    for info in foreign {
        let floats = info.parts().into_iter().filter(|stored| stored.part.dtype.is_dense_float());
        let floats: Vec<_> = floats.cloned().map(TensorInfo::of_plain).collect();
        let found = scan(&floats, |_| monitor.advance(0))?;
        findings.extend(found.into_iter().filter(|finding| finding.code.is_damage()));
        let message = format!("is {}, so its codes are not checked", info.encoding());
        findings.push(Finding::new(FindingCode::Unchecked, info, message));
    }
    Ok(findings)
}

/// Finds negative or all-zero FP8 tile scales, which dequantized values would not show.
fn absurd_tile_scales(info: &TensorInfo) -> Result<Option<Finding>> {
    let stored =
        info.tiles().map(|tiles| &tiles.scales).filter(|stored| stored.part.dtype.is_dense_float());
    let Some(scales) = stored.map(read_all).transpose()? else { return Ok(None) };
    let is_absurd =
        scales.iter().any(|&scale| scale < 0.0) || scales.iter().all(|&scale| scale == 0.0);
    let message = "has a negative scale, or only zero scales";
    Ok(is_absurd.then(|| Finding::new(FindingCode::AbsurdScale, info, message)))
}

fn read_all(stored: &StoredTensor) -> Result<ArrayD<f64>> {
    let info = TensorInfo::of_plain(stored.clone());
    info.read_array(0..info.geometry().rows(), info.shape())
}

pub(super) fn activation_scales(checkpoint: &Checkpoint) -> Result<Vec<Finding>> {
    let is_scale = |StoredTensor { part, .. }: &&StoredTensor| {
        part.dtype.is_dense_float() && !part.name.ends_with("zero_point")
    };
    let mut findings = Vec::new();
    for stored in checkpoint.activations().tensors.iter().filter(is_scale) {
        // Some layouts divide by a scale where others multiply.
        let smallest = 2_f64.powi(PLAUSIBLE.start);
        let is_absurd = |scale: &&f64| !(smallest..smallest.recip()).contains(scale);
        if let Some(scale) = read_all(stored)?.iter().find(is_absurd) {
            let info = TensorInfo::of_plain(stored.clone());
            let message = format!("is a scale of activations with the implausible value {scale:?}");
            findings.push(Finding::new(FindingCode::AbsurdFactor, &info, message));
        }
    }
    Ok(findings)
}

fn scan<'a>(
    tensors: impl IntoIterator<Item = &'a TensorInfo, IntoIter: Send>,
    advance: impl Fn(u64) -> Result<()> + Sync,
) -> Result<Vec<Finding>> {
    let holds_floats = |info: &&TensorInfo| {
        info.dtype().is_none_or(|dtype| dtype.is_dense_float() || dtype.number_type().is_some())
    };
    let jobs = tensors.into_iter().filter(holds_floats);
    let jobs =
        jobs.flat_map(|info| info.regions(info.row_axis()).map(move |region| (info, region)));
    let work = |floats: &mut Floats, (info, region): (&'a TensorInfo, Region)| {
        advance(region.len() as u64)?;
        let mut reader = Reader { info, region, statistics: Statistics::default() };
        reader.read(floats).map(|()| reader)
    };
    let mut findings = Vec::new();
    let mut statistics = Statistics::default();
    in_order(jobs, work, |reader| {
        let Reader { info, region, statistics: of_region } = reader;
        statistics.merge(of_region);
        let geometry = info.geometry();
        if region.rows.end == geometry.rows() && region.columns.end == geometry.row_len {
            findings.extend(std::mem::take(&mut statistics).into_findings(info));
        }
    })?;
    Ok(findings)
}

/// Gathers the statistics of one region.
struct Reader<'a> {
    info: &'a TensorInfo,
    region: Region,
    statistics: Statistics,
}

impl Reader<'_> {
    fn read(&mut self, floats: &mut Floats) -> Result<()> {
        let [values, _] = f32::buffers(floats);
        let read = if let Some(blocks) = self.info.blocks() {
            self.read_blocks(blocks, values)
        } else if let Some(dtype) = self.info.dtype() {
            with_float!(dtype, T => self.read_plain::<T>(floats))
        } else {
            self.read_other(values)
        };
        let Err(error) = read else { return Ok(()) };
        let code = match error.kind() {
            ErrorKind::NonFinite if self.info.blocks().is_some() => FindingCode::AbsurdFactor,
            ErrorKind::NonFinite => FindingCode::NonFinite,
            ErrorKind::InvalidFile => FindingCode::InvalidCode,
            _ => return self.info.locate_error(Err(error)),
        };
        self.statistics.add_fault(code, || error.cause().into());
        Ok(())
    }

    fn read_plain<T: Buffered>(&mut self, floats: &mut Floats) -> Result<()> {
        let [values, _] = T::buffers(floats);
        values.resize(self.region.len(), T::default());
        self.info.read(self.info.geometry(), &self.region, values)?;
        let amax = Backend::current().amax(T::erase(values));
        self.statistics.has_nonzero = amax != 0.0;
        if let Some(index) = (!amax.is_finite()).then(|| first_non_finite(values)).flatten() {
            let message = format!("has {:?} at {:?}", values[index], self.place(index));
            self.statistics.add_fault(FindingCode::NonFinite, || message);
        }
        Ok(())
    }

    fn read_other(&mut self, values: &mut Vec<f32>) -> Result<()> {
        values.resize(self.region.len(), 0.0);
        self.info.read(self.info.geometry(), &self.region, values)?;
        values.chunks(RUN_LEN).for_each(|run| self.statistics.add_block(amax(run).into()));
        Ok(())
    }

    fn read_blocks(&mut self, blocks: &Blocks, elements: &mut Vec<f32>) -> Result<()> {
        let format = blocks.format.0;
        let geometry = self.info.geometry();
        let (codes, scales) = blocks.planes(geometry, &self.region)?;
        let global_scale = blocks.global_scales(geometry, self.region.rows.clone())?[0].apply(1.0);
        let one = format.scale.encode(1.0, Default::default(), Default::default()) as u8;
        elements.resize(scales.len() * format.len, 0.0);
        let ones = vec![one; scales.len()];
        let decoded = FloatSliceMut::F32(elements);
        Backend::current().dequantize(format, &codes, &ones, TensorFactor::ONE, decoded);

        let scale_values: Vec<_> = (0..256).map(|code| format.scale.value(code)).collect();
        let largest = format.element.max() as f32;
        self.statistics.saturated = elements.iter().filter(|value| value.abs() >= largest).count();
        for (index, (block, &scale)) in elements.chunks(format.len).zip(&*scales).enumerate() {
            let scale = scale_values[usize::from(scale)];
            let amax = amax(block);
            let Some((code, what)) = fault_of_block(scale, amax) else {
                self.statistics.add_block(scale * f64::from(amax) * f64::from(global_scale));
                continue;
            };
            let place = self.place_of_block(index, format.len);
            self.statistics.add_fault(code, || format!("has {what} in the block at {place:?}"));
        }

        let log2_amax = (global_scale * NVFP4_RANGE).log2();
        let is_plausible = (PLAUSIBLE.start as f32..PLAUSIBLE.end as f32).contains(&log2_amax);
        self.statistics.has_codes = Backend::current().amax(FloatSlice::F32(elements)) > 0.0;
        if !is_plausible && self.statistics.has_codes {
            let message =
                || format!("has an nvfp4 global scale factor that multiplies by {global_scale:?}");
            self.statistics.add_fault(FindingCode::AbsurdFactor, message);
        }
        Ok(())
    }

    fn place(&self, index: usize) -> Vec<usize> {
        self.info.place(self.info.geometry(), &self.region, index)
    }

    fn place_of_block(&self, index: usize, block_len: usize) -> Vec<usize> {
        let row_len = self.region.columns.len();
        let row_blocks = row_len.div_ceil(block_len);
        self.place(index / row_blocks * row_len + index % row_blocks * block_len)
    }
}

fn fault_of_block(scale: f64, amax: f32) -> Option<(FindingCode, &'static str)> {
    if scale.is_nan() {
        return Some((FindingCode::NanScale, "a NaN scale"));
    } else if !amax.is_finite() {
        return Some((FindingCode::NonFinite, "a NaN or infinite element"));
    }
    (scale < 0.0 && amax > 0.0).then_some((FindingCode::AbsurdScale, "a negative scale"))
}

/// The largest magnitude, compared by bits so that NaN wins.
fn amax(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max))
}
