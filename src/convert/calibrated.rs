//! The part of a plan that calibration carries out.

use std::collections::HashMap;

use super::plan::{Plan, Purpose};
use crate::checkpoint::{Item, Writer};
use crate::error::{Locate, Result};
use crate::family::architecture::PROJECTIONS;
use crate::model::{Calibration, Calibrator, Replacement};
use crate::progress::Monitor;
use crate::tensor::ErrorStats;
use crate::tensor::window::Geometry;

impl Plan<'_> {
    pub(super) fn prepare_calibration(&mut self, calibration: &Calibration) -> Result<()> {
        let calibrator = Calibrator::new(calibration, self.source)?;
        if let Some((found, wanted)) = calibrator.shortfall() {
            self.warn(format!(
                "the text gave {found} of {wanted} tokens; calibrating on so few can do harm"
            ));
        }
        self.warn("norms and weights are rescaled together, so judge the result with `eval`, not tensor by tensor");
        let is_projection = |item: &Item| {
            item.module().is_some_and(|module| PROJECTIONS.iter().any(|own| module.ends_with(own)))
        };
        for (tensor, _) in self
            .report
            .tensors
            .iter_mut()
            .zip(&self.output.items)
            .filter(|(_, item)| is_projection(item))
        {
            tensor.scale_rule = None;
        }
        (self.report.calibrated, self.calibrator) = (true, Some(calibrator));
        Ok(())
    }

    /// Writes what calibration makes, and returns those items with their errors.
    pub(super) fn calibrate(
        &self,
        writer: &Writer<'_>,
        monitor: &Monitor<'_>,
    ) -> Result<HashMap<usize, Option<ErrorStats>>> {
        let (mut written, items) = (HashMap::new(), &self.output.items);
        let (Some(calibrator), Purpose::Quantize(recipe)) = (&self.calibrator, &self.purpose)
        else {
            return Ok(written);
        };
        let quantizers = items
            .iter()
            .filter_map(|item| Some((&*item.name, recipe.quantizer(item.format()?))))
            .collect();
        let mut write = |name: &str, replacement| {
            let index = items
                .binary_search_by(|item| item.name.as_str().cmp(name))
                .expect("it is the source's");
            match replacement {
                Replacement::Blocks(tensor, error) => {
                    written.insert(index, Some(error));
                    writer.write_tensor(index, &tensor)
                }
                Replacement::Dense(values) => {
                    written.insert(index, None);
                    let geometry = Geometry::flat(values.len());
                    writer.write_values(index, geometry, &geometry.window_of(0..1), &values)
                }
            }
        };
        let holds_factors = self.report.layout.writable()?.holds_factors();
        calibrator
            .run(self.source, &quantizers, holds_factors, monitor, &mut write)
            .in_file(self.source.path())?;
        Ok(written)
    }
}
