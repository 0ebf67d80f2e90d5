//! The part of a plan that calibration carries out.

use std::collections::HashMap;

use super::plan::Plan;
use super::report::first_and_more;
use super::step::Loss;
use super::tally::Tally;
use super::task::{Action, Task};
use crate::checkpoint::{Slots, Writer};
use crate::error::{Locate, Result};
use crate::model::{Calibration, Calibrator, Replacement};
use crate::progress::Monitor;
use crate::tensor::window::{Geometry, times};

impl Plan<'_> {
    pub(super) fn prepare_calibration(&mut self, calibration: &Calibration) -> Result<()> {
        let calibrator = Calibrator::new(calibration, self.source)?;
        if let Some((found, wanted)) = calibrator.shortfall() {
            self.summary.warnings.push(format!(
                "the text gave {found} of {wanted} tokens; calibrating on so few can do harm"
            ));
        }
        let rescaled = "norms and weights are rescaled together, so judge the result with `eval`, not tensor by tensor";
        self.summary.warnings.push(rescaled.into());
        let mut rounded = Vec::new();
        for task in &mut self.tasks {
            let Action::Quantize(quantizer) = &mut task.action else { continue };
            match self.source.behind(&task.view).name() {
                name if calibrator.fits(name) => *quantizer = quantizer.without_rule(),
                name => rounded.push(name),
            }
        }
        if let Some(names) = first_and_more(rounded.into_iter()) {
            self.summary.warnings.push(format!(
                "calibration reaches only the layers that the model runs; it leaves {names} to rounding"
            ));
        }
        (self.summary.calibrated, self.calibrator) = (true, Some(calibrator));
        Ok(())
    }

    /// Writes what calibration makes.
    pub(super) fn calibrate(
        &self,
        writer: &Writer<'_>,
        monitor: &Monitor<'_>,
        tally: &mut Tally,
    ) -> Result<()> {
        let Some(calibrator) = &self.calibrator else { return Ok(()) };
        let tasks: HashMap<_, _> =
            self.tasks.iter().map(|task| (self.source.behind(&task.view).name(), task)).collect();
        let quantizers = tasks.iter().filter_map(|(&name, task)| match task.action {
            Action::Quantize(quantizer) => Some((name, quantizer)),
            _ => None,
        });
        let quantizers = quantizers.collect();
        let calibrating = calibrator.begin(self.source).in_file(self.source.path())?;
        let mut streams = calibrating.first_streams(monitor).in_file(self.source.path())?;
        calibrating.announce(0, monitor)?;
        let mut write = |name: &str, replacement| {
            let tensor = tasks[name].view.first_tensor();
            tally.replaced.insert(tensor);
            if let Replacement::Blocks(_, error) = replacement {
                tally.add(Loss { tensor, error });
            }
            write_in_place_of_source(writer, tasks[name], self.slots(tasks[name]), &replacement)
        };
        for layer in 0..calibrating.layers() {
            calibrating
                .fit_layer(layer, &mut streams, &quantizers, monitor, &mut write)
                .in_file(self.source.path())?;
        }
        Ok(())
    }
}

/// The rows of the replacement go where the task would have put those of its source.
fn write_in_place_of_source(
    writer: &Writer<'_>,
    task: &Task,
    slots: &Slots,
    replacement: &Replacement,
) -> Result<()> {
    let geometry @ Geometry { row_len, .. } = task.view.geometry();
    let mut landing = 0;
    for run in task.view.runs(0..geometry.rows()) {
        let window = geometry.window_of(landing..landing + run.rows.len());
        landing = window.rows.end;
        match replacement {
            Replacement::Dense(values) => {
                writer.write_values(slots, geometry, &window, &values[times(run.rows, row_len)])?;
            }
            Replacement::Blocks(tensor, _) => {
                let rows = tensor.slice_outer(run.rows)?;
                let mut elements = rows.element_bytes().to_vec();
                let mut scales = rows.scale_bytes().to_vec();
                slots.round_to_fit(&mut elements, &mut scales);
                writer.write_blocks(slots, &window, &elements, &scales)?;
            }
        }
    }
    match replacement {
        Replacement::Blocks(tensor, _) => writer.write_factors(slots, tensor.factors()),
        Replacement::Dense(_) => Ok(()),
    }
}
