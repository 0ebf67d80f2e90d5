//! Grouping a checkpoint's stored tensors (codes, scales, global scales) into logical tensors as it
//! is opened. The detected layout takes what it recognizes out of the [`Pool`].

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashSet};
use std::ops::Bound;
use std::sync::Arc;

use super::activations::ActivationScales;
use super::schema::{PartSchema, ScaleOrder, StorageSchema};
use crate::checkpoint::decode::blocks::GlobalScaleForm;
use crate::checkpoint::decode::tensor_info::{Storage, TensorInfo};
use crate::container::{StoredTensor, TensorEntry};
use crate::error::{Error, Result, ensure, error};
use crate::family::module_of;
use crate::tensor::Format;

/// The stored tensors still to be grouped, and the logical tensors made so far.
pub(crate) struct Pool {
    ungrouped: BTreeMap<Arc<str>, StoredTensor>,
    grouped: Vec<TensorInfo>,
    /// The weights whose per-layer settings keep their input activations dense.
    pub dense_inputs: HashSet<String>,
}

impl Pool {
    pub fn new(ungrouped: BTreeMap<Arc<str>, StoredTensor>) -> Self {
        Self { ungrouped, grouped: Vec::new(), dense_inputs: HashSet::new() }
    }

    pub fn parts(&self) -> impl Iterator<Item = &TensorEntry> {
        self.ungrouped.values().map(|stored| &stored.part)
    }

    /// The stem of each ungrouped tensor name that ends in `suffix`.
    pub fn stems(&self, suffix: &str) -> Vec<String> {
        self.ungrouped
            .keys()
            .filter_map(|name| name.strip_suffix(suffix))
            .map(str::to_owned)
            .collect()
    }

    pub fn starting_with<'a>(&'a self, stem: &'a str) -> impl Iterator<Item = &'a str> {
        let from = self.ungrouped.range::<str, _>((Bound::Included(stem), Bound::Unbounded));
        from.map(|(name, _)| &**name).take_while(move |name| name.starts_with(stem))
    }

    pub fn get(&self, stem: &str, suffix: &str) -> Option<&StoredTensor> {
        self.ungrouped.get(&*[stem, suffix].concat())
    }

    pub fn take(&mut self, stem: &str, suffix: &str) -> Option<StoredTensor> {
        self.ungrouped.remove(&*[stem, suffix].concat())
    }

    pub fn require(&mut self, stem: &str, suffix: &str) -> Result<StoredTensor> {
        self.take(stem, suffix).ok_or_else(|| {
            error!(InvalidFile, "`{stem}{suffix}` is missing, and is needed to decode it")
        })
    }

    pub fn add(&mut self, tensor: TensorInfo) {
        self.grouped.push(tensor);
    }

    /// Adds a block-scaled tensor with the global scale that belongs to it.
    pub fn add_blocks(
        &mut self,
        mut tensor: TensorInfo,
        global_scales: Option<(StoredTensor, GlobalScaleForm)>,
    ) -> Result<()> {
        if let Storage::Blocks(blocks) = &mut tensor.storage {
            blocks.global_scales = global_scales;
            let checked = blocks.check_global_scales(&tensor.shape);
            tensor.locate_error(checked)?;
        }
        self.add(tensor);
        Ok(())
    }

    /// Whether any ungrouped tensor has a dtype that could be codes or their scales.
    pub fn may_have_codes(&self) -> bool {
        self.parts().any(|part| !part.dtype.is_dense_float())
    }

    /// Whether some pair of tensors has the names and dtypes of a schema.
    pub fn has_any(&self, schemas: &[StorageSchema]) -> bool {
        self.may_have_codes() && schemas.iter().any(|schema| self.pairs(schema).next().is_some())
    }

    fn pairs<'a>(
        &'a self,
        schema: &'a StorageSchema,
    ) -> impl Iterator<Item = [&'a StoredTensor; 2]> {
        self.ungrouped.values().filter_map(|scales| {
            let elements = self.get(
                scales.part.name.strip_suffix(schema.scales.suffix)?,
                schema.elements.suffix,
            )?;
            schema.accepts(elements.part.dtype, scales.part.dtype).then_some([elements, scales])
        })
    }

    /// Groups every pair of tensors that has the names and dtypes of a schema. Shapes then
    /// determine the format, and `declared`, the config's formats for a tensor, breaks ties.
    pub fn gather(
        &mut self,
        schemas: &[StorageSchema],
        declared: impl Fn(&str) -> Vec<Format>,
    ) -> Result<()> {
        for alike in schemas.chunk_by(|a, b| a.names() == b.names()) {
            let [dense, elements, scales] = alike[0].names();
            for stem in self.stems(scales) {
                let [Some(codes), Some(scales)] =
                    [elements, scales].map(|part| self.get(&stem, part))
                else {
                    continue;
                };
                let name = format!("{stem}{dense}");
                let path = codes.file.path.clone();
                let locate = |error: Error| error.in_tensor(&name).in_file(&path);
                let chosen = choose(alike, &name, [codes, scales], &declared).map_err(locate)?;
                if let Some((schema, tensor)) = chosen {
                    self.group(&stem, schema, tensor).map_err(locate)?;
                }
            }
        }
        Ok(())
    }

    /// Adds `tensor`, and removes its codes, scales and global scale from the ungrouped tensors.
    fn group(&mut self, stem: &str, schema: &StorageSchema, tensor: TensorInfo) -> Result<()> {
        self.take(stem, schema.elements.suffix);
        self.take(stem, schema.scales.suffix);
        let global_scales = match schema.global_scale {
            // MLX leaves the global scale out more often than not.
            Some((suffix, form @ GlobalScaleForm::Amax)) => self.take(stem, suffix).zip(Some(form)),
            Some((suffix, form)) => Some((self.require(stem, suffix)?, form)),
            None => None,
        };
        self.add_blocks(tensor, global_scales)
    }

    /// Refuses tensors that look quantized in a checkpoint that has no quantization config.
    pub fn refuse_undeclared(&self, schemas: &[StorageSchema]) -> Result<()> {
        let Some([elements, scales]) = schemas.iter().find_map(|schema| self.pairs(schema).next())
        else {
            return Ok(());
        };
        let scales = &scales.part.name;
        Err(located(
            error!(
                InvalidFile,
                "looks quantized, with scales in `{scales}`, but no `quantization_config` says \
                 how; put the model's config.json beside the weights"
            ),
            elements,
        ))
    }

    /// Refuses codes without scales and scales without codes, which would be misread as weights.
    pub fn refuse_orphans(&self, schemas: &[StorageSchema]) -> Result<()> {
        let sides = schemas
            .iter()
            .flat_map(|s| [(s.elements, s.scales.suffix), (s.scales, s.elements.suffix)]);
        for (PartSchema { suffix, dtype }, partner) in sides {
            let is_part = |part: &TensorEntry| part.dtype == dtype && part.shape.len() >= 2;
            for stored in self.ungrouped.values().filter(|stored| is_part(&stored.part)) {
                let stem = stored.part.name.strip_suffix(suffix);
                if let Some(stem) = stem.filter(|stem| self.get(stem, partner).is_none()) {
                    let missing = error!(
                        InvalidFile,
                        "`{stem}{partner}` is missing, and is needed to decode it"
                    );
                    return Err(located(missing, stored));
                }
            }
        }
        Ok(())
    }

    /// Moves the activation and KV cache scales, which are not model tensors, into `scales`.
    pub fn take_scales(&mut self, scales: &mut ActivationScales) {
        scales.dense_inputs = std::mem::take(&mut self.dense_inputs);
        let weights = self.grouped.iter().filter_map(|tensor| module_of(&tensor.name));
        let modules = LazyCell::new(|| weights.clone().collect::<HashSet<_>>());
        if weights.clone().next().is_some() {
            let is_scale = |_: &_, stored: &mut StoredTensor| {
                scales.includes(&stored.part, |module| modules.contains(module))
            };
            let taken = self.ungrouped.extract_if(.., is_scale).map(|(_, stored)| stored).collect();
            scales.tensors = taken;
        }
    }

    /// All logical tensors, sorted by name. Each ungrouped tensor becomes a plain one.
    pub fn finish(self) -> Result<Vec<TensorInfo>> {
        let Self { ungrouped, grouped: mut tensors, .. } = self;
        tensors.extend(ungrouped.into_values().map(TensorInfo::of_plain));
        tensors.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        if let Some([first, _]) = tensors.array_windows().find(|[a, b]| a.name == b.name) {
            return first
                .locate_error(Err(error!(InvalidFile, "is stored twice, in different forms")));
        }
        Ok(tensors)
    }
}

fn located(error: Error, stored: &StoredTensor) -> Error {
    error.in_tensor(&stored.part.name).in_file(&stored.file.path)
}

/// The schema that codes and scales follow, or `None` if their dtypes belong to another scheme.
fn choose<'a>(
    alike: &'a [StorageSchema],
    name: &str,
    parts: [&StoredTensor; 2],
    declared: &impl Fn(&str) -> Vec<Format>,
) -> Result<Option<(&'a StorageSchema, TensorInfo)>> {
    let [elements, scales] = parts.map(|stored| &stored.part);
    let mut typed =
        alike.iter().filter(|schema| schema.accepts(elements.dtype, scales.dtype)).peekable();
    if typed.peek().is_none() {
        return Ok(None);
    }
    let mut fitting: Vec<_> =
        typed.filter_map(|s| Some((s, s.read(name, parts, ScaleOrder::Rows)?))).collect();
    let possible: Vec<_> = fitting.iter().map(|(schema, _)| schema.format).collect();
    ensure!(
        !possible.is_empty(),
        InvalidFile,
        "scales `{}` of shape {:?} do not fit {} elements of shape {:?}",
        scales.name,
        scales.shape,
        elements.dtype,
        elements.shape
    );
    let declared = declared(name);
    fitting.retain(|(schema, _)| declared.is_empty() || declared.contains(&schema.format));
    ensure!(
        !fitting.is_empty(),
        InvalidFile,
        "is stored as {possible:?}, but the config says {declared:?}"
    );
    let element_type = fitting[0].0.format.element_type();
    let agree = fitting.iter().all(|(schema, _)| schema.format.element_type() == element_type);
    ensure!(agree, InvalidFile, "could be any of {possible:?}, and the config does not say which");
    Ok(fitting.into_iter().next())
}
