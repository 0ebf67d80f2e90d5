//! Writes a calibrated layer into the output in place of the source's rows: GPTQ's codes and
//! scales, and the dense tensors that smoothing has rescaled.

use std::collections::{BTreeSet, HashMap};

use crate::block::TensorFactor;
use crate::checkpoint::write::writer::Writer;
use crate::convert::plan::Plan;
use crate::convert::task::{Action, Task};
use crate::encoding::fp8::Fp8Rows;
use crate::error::{Result, error};
use crate::family::{Run, View};
use crate::model::{LayerResult, Quantized, QuantizedProjection, SmoothedTensor};
use crate::region::Region;
use crate::tensor::times;

/// One layer's calibration results, keyed by source tensor index.
pub(in crate::convert) struct Substitutes<'a> {
    /// The quantized row that replaces each stored row.
    fitted: HashMap<usize, Vec<Option<FittedRow<'a>>>>,
    /// The smoothed values, by their position in the stored tensor.
    rescaled: HashMap<usize, HashMap<usize, f32>>,
}

#[derive(Clone, Copy)]
struct FittedRow<'a> {
    of: &'a QuantizedProjection,
    index: usize,
}

impl FittedRow<'_> {
    fn is_followed_by(&self, next: &Self) -> bool {
        std::ptr::eq(self.of, next.of) && self.index + 1 == next.index
    }
}

impl<'a> Substitutes<'a> {
    pub fn new(result: &'a LayerResult) -> Self {
        let mut all = Self { fitted: HashMap::new(), rescaled: HashMap::new() };
        for fitted @ QuantizedProjection { runs, .. } in &result.fitted {
            let source = runs[0].source;
            let rows = all.fitted.entry(source.tensor).or_default();
            rows.resize(source.geometry.rows(), None);
            for (row, stored) in runs.iter().flat_map(|run| run.rows.clone()).enumerate() {
                rows[stored] = Some(FittedRow { of: fitted, index: row });
            }
        }
        for SmoothedTensor { runs, values } in &result.rescaled {
            for ((tensor, position), &value) in places(runs).zip(values) {
                all.rescaled.entry(tensor).or_default().insert(position, value);
            }
        }
        all
    }

    pub fn tensors(&self) -> BTreeSet<usize> {
        self.fitted.keys().chain(self.rescaled.keys()).copied().collect()
    }

    /// Writes a task that has rows of one of [`tensors`](Self::tensors).
    pub fn write(&self, plan: &Plan<'_>, task: &Task, writer: &Writer<'_>) -> Result<()> {
        let mut regions = task.view.regions(plan.source.equal_parts(&task.view));
        if !matches!(task.action, Action::Quantize(_)) {
            return regions.try_for_each(|region| self.write_values(plan, task, &region, writer));
        }
        let slots = plan.slots(task);
        let geometry = task.view.geometry();
        let rows = self.fitted_rows(&task.view)?;
        if let Some(format) = plan.fp8_format(task) {
            return format.regions(geometry).try_for_each(|region| {
                let mut gathered = Fp8Rows::empty(format, geometry.row_len);
                for FittedRow { of: fitted, index } in &rows[region.rows.clone()] {
                    let Quantized::Fp8(matrix) = &fitted.tensor else { unreachable!("it is FP8") };
                    gathered.push(matrix, *index);
                }
                writer.write_fp8(slots, region.rows.start, &gathered.into_tiles())
            });
        }
        let mut next_row = 0;

        for run in rows.chunk_by(FittedRow::is_followed_by) {
            let FittedRow { of: fitted, index: first } = run[0];
            let region = geometry.region_of(next_row..next_row + run.len());
            match &fitted.tensor {
                Quantized::Mx(tensor) => {
                    let blocks = tensor.slice_outer(first..first + run.len())?;
                    let mut elements = blocks.element_bytes().to_vec();
                    let mut scales = blocks.scale_bytes().to_vec();
                    slots.round_to_fit(&mut elements, &mut scales);
                    writer.write_blocks(slots, &region, &elements, &scales)?;
                }
                Quantized::Fp8(_) => unreachable!("it is written in whole tiles"),
                Quantized::Ggml(ty, bytes) => {
                    let rows = times(first..first + run.len(), ty.bytes(geometry.row_len));
                    writer.write_ggml_blocks(slots, geometry, &region, &bytes[rows])?;
                }
            }
            next_row = region.rows.end;
        }

        // All rows of one task share their global scales. That of the inputs must cover those of each.
        let largest = rows.iter().filter_map(|row| row.of.input_global_scale).reduce(f32::max);
        let input_global_scale = largest.zip(plan.output.manifest.input_global_scale_of(task.item));
        if let Some((global_scale, (member, form))) = input_global_scale {
            let stored = form.store(TensorFactor::Multiply(global_scale));
            writer.write_bytes(&plan.output.slots[member], 0, &stored.to_le_bytes())?;
        }
        let Quantized::Mx(tensor) = &rows[0].of.tensor else { return Ok(()) };
        writer.write_global_scales(slots, tensor.factors())
    }

    fn fitted_rows(&self, view: &View) -> Result<Vec<FittedRow<'a>>> {
        let runs = view.runs(0..view.geometry().rows()).into_iter();
        let rows = runs.flat_map(|Run { source, rows }| {
            rows.map(move |row| self.fitted.get(&source.tensor)?[row])
        });
        rows.collect::<Option<_>>().ok_or_else(|| {
            error!(
                Unsupported,
                "calibration reaches only a part of it; `Recipe::keep` leaves it dense"
            )
        })
    }

    fn write_values(
        &self,
        plan: &Plan<'_>,
        task: &Task,
        region: &Region,
        writer: &Writer<'_>,
    ) -> Result<()> {
        let view = &task.view;
        let mut values = Vec::<f32>::new();
        plan.source.read_values(view, region, &mut values)?;
        let runs = view.runs(region.rows.clone());
        let columns = (0..view.geometry().row_len).cycle();
        let within = places(&runs)
            .zip(columns)
            .filter_map(|(place, column)| region.columns.contains(&column).then_some(place));
        for (value, (tensor, position)) in values.iter_mut().zip(within) {
            if let Some(new) = self.rescaled.get(&tensor).and_then(|all| all.get(&position)) {
                *value = view.value_of(*new);
            }
        }
        writer.write_values(plan.slots(task), view.geometry(), region, &values)
    }
}

/// The tensor and the position of each value of some stored rows.
fn places(runs: &[Run]) -> impl Iterator<Item = (usize, usize)> {
    runs.iter().flat_map(|Run { source, rows }| {
        let len = source.geometry.row_len;
        let place =
            move |index| (source.tensor, source.geometry.position(index / len, index % len));
        times(rows.clone(), len).map(place)
    })
}
