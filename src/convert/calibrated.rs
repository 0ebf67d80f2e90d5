//! The part of a plan that calibration carries out.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, BufWriter};
use std::path::PathBuf;

use super::plan::Plan;
use super::report::first_and_more;
use super::step::Loss;
use super::tally::Tally;
use super::task::{Action, Task};
use crate::checkpoint::{Slots, Writer};
use crate::error::{Locate, Result};
use crate::model::{Calibrating, Calibration, Calibrator, Replacement, Streams};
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
            let Action::Quantize(method) = &mut task.action else { continue };
            match self.source.behind(&task.view).name() {
                name if calibrator.fits(name) => method.rule = None,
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
        let calibrated = calibrator
            .begin(self.source)
            .and_then(|calibrating| self.fit_layers(&calibrating, writer, monitor, tally));
        calibrated.in_file(self.source.path())
    }

    fn fit_layers(
        &self,
        calibrating: &Calibrating<'_>,
        writer: &Writer<'_>,
        monitor: &Monitor<'_>,
        tally: &mut Tally,
    ) -> Result<()> {
        let tasks: HashMap<_, _> =
            self.tasks.iter().map(|task| (self.source.behind(&task.view).name(), task)).collect();
        let quantizers = tasks.iter().filter_map(|(&name, task)| match task.action {
            Action::Quantize(method) => Some((name, method.quantizer())),
            _ => None,
        });
        let quantizers = quantizers.collect();
        let first = tally.finished.layers.unwrap_or(0);
        if first >= calibrating.layers() {
            return Ok(());
        }
        let mut streams = match tally.finished.layers.and_then(|layers| self.streams_file(layers)) {
            Some(path) => {
                let mut file = BufReader::new(File::open(&path).in_file(&path)?);
                calibrating.read_streams(&mut file).in_file(&path)?
            }
            None => {
                let streams = calibrating.first_streams(monitor)?;
                self.record_layers(0, &streams, writer, tally).map(|()| streams)?
            }
        };

        calibrating.announce(first, monitor)?;
        for layer in first..calibrating.layers() {
            let mut write = |name: &str, replacement| {
                let (task, tensor) = (tasks[name], tasks[name].view.first_tensor());
                tally.replace(tensor);
                if let Replacement::Blocks(_, error) = replacement {
                    tally.add(Loss { tensor, error });
                }
                write_in_place_of_source(writer, task, self.slots(task), &replacement)
            };
            calibrating.fit_layer(layer, &mut streams, &quantizers, monitor, &mut write)?;
            self.record_layers(layer + 1, &streams, writer, tally)?;
        }
        Ok(())
    }

    /// Two files take turns, so that the last record's is whole while the next is written.
    fn streams_file(&self, layers: usize) -> Option<PathBuf> {
        Some(self.output.kept_folder()?.join(format!("streams-{}", layers % 2)))
    }

    fn record_layers(
        &self,
        layers: usize,
        streams: &Streams,
        writer: &Writer<'_>,
        tally: &mut Tally,
    ) -> Result<()> {
        if let Some(path) = self.streams_file(layers) {
            let save = || {
                let mut file = BufWriter::new(File::create(&path)?);
                streams.write_to(&mut file)?;
                file.into_inner()?.sync_all()
            };
            save().in_file(&path)?;
        }
        tally.finished.layers = Some(layers);
        writer.record(&tally.take_record())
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
