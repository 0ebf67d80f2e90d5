//! [`TransformersModel`]: any checkpoint, including GGUF and MLX, under the tensor names and config
//! that transformers would have saved.

use ndarray::{Array3, ArrayD, Axis};

use super::checkpoint::Checkpoint;
use crate::checkpoint::discover::json::to_text;
use crate::checkpoint::layout::{Layout, Model};
use crate::container::zeroed;
use crate::element::Float;
use crate::error::{Locate, Result};
use crate::family::{Config, View, openai};
use crate::region::{Geometry, cut};
use crate::suggestions::no_such_tensor;
use crate::tensor::MxTensor;

/// A [`Checkpoint`] in any layout, with the tensor names, arrangement and config that transformers
/// loads. Quantized tensors can still be read without dequantizing them.
///
/// ```
/// use microscale::{Checkpoint, Format, Plan, TransformersModel};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let [gguf, out] = ["model.gguf", "out"].map(|name| folder.path().join(name));
/// let source = Checkpoint::open("fixtures/models/llama")?;
/// Plan::quantize(&source, &gguf, Format::MXFP4)?.run()?;
/// Plan::quantize(&source, &out, Format::MXFP4)?.run()?;
///
/// let model = TransformersModel::new(Checkpoint::open(&gguf)?)?;
/// let name = "model.layers.0.self_attn.q_proj.weight"; // GGUF permutes its rows
/// assert_eq!(model.array_as::<f32>(name)?, Checkpoint::open(&out)?.array(name)?);
/// assert_eq!(model.matrices(name)?[0].dequantize::<f32>(), model.array_as::<f32>(name)?);
/// # Ok::<(), microscale::Error>(())
/// ```
#[derive(Debug)]
pub struct TransformersModel {
    checkpoint: Checkpoint,
    config: Config,
    /// Sorted by name.
    views: Vec<View>,
}

impl TransformersModel {
    /// Wraps a checkpoint, without loading its tensors.
    ///
    /// # Errors
    ///
    /// If the checkpoint has no config, or if an engine's renaming cannot be undone for this model
    /// family.
    pub fn new(checkpoint: Checkpoint) -> Result<Self> {
        let (mut config, mut views) = restore(&checkpoint).in_file(checkpoint.path())?;
        config.remove_quantization();
        views.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self { checkpoint, config, views })
    }

    /// The model's `config.json`, without a quantization config.
    pub fn config_json(&self) -> String {
        to_text(self.config.as_json())
    }

    /// The name and the shape of every tensor, sorted by name.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = (&str, &[usize])> {
        self.views.iter().map(|view| (&*view.name, &*view.shape))
    }

    /// The shape of one tensor, if the model has it.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.view(name)?.shape)
    }

    /// The axis of a weight that its layer's inputs run along, if that is known. It is the last,
    /// but for GPT-2's layers and the experts of some families.
    ///
    /// # Errors
    ///
    /// If the tensor is missing.
    pub fn input_axis(&self, name: &str) -> Result<Option<Axis>> {
        let view = self.find(name)?;
        Ok(view.role.input_axis(view.shape.len()).map(Axis))
    }

    /// Reads a quantized matrix, or each matrix of a quantized stack such as a layer's experts. The
    /// result is empty for any other tensor.
    ///
    /// # Errors
    ///
    /// If the tensor is missing, has NaN scales, or cannot be read.
    pub fn matrices(&self, name: &str) -> Result<Vec<MxTensor>> {
        let view = self.find(name)?;
        let rank = view.shape.len();
        let geometry = view.geometry();
        let has_matrices = (2..=3).contains(&rank)
            && view.axis + 2 >= rank
            && view.len() > 0
            && view.keeps_values()
            && geometry == Geometry::new(&view.shape, view.axis);
        if !has_matrices || self.checkpoint.format_of(view).is_none() {
            return Ok(Vec::new());
        }
        let read = |rows| {
            let matrix = self.checkpoint.read_codes(view, &geometry.region_of(rows))?;
            if view.axis + 1 == rank { Ok(matrix) } else { matrix.transposed() }
        };
        let count = view.shape[..rank - 2].iter().product::<usize>();
        cut(0..geometry.rows(), geometry.rows() / count).map(read).collect()
    }

    /// Reads any tensor, decoded to `T`.
    ///
    /// # Errors
    ///
    /// As [`Checkpoint::array_as`].
    pub fn array_as<T: Float>(&self, name: &str) -> Result<ArrayD<T>> {
        let view = self.find(name)?;
        let stored = self.checkpoint.tensor_of(view);
        stored.check_decodable()?;
        let mut rows = stored.locate_error(zeroed(view.len()))?;
        let mut start = 0;
        for region in view.regions(self.checkpoint.equal_parts(view)) {
            self.checkpoint.fill_values(view, &region, &mut rows[start..][..region.len()])?;
            start += region.len();
        }
        let Geometry { outer, row_len, inner } = view.geometry();
        let rows =
            Array3::from_shape_vec((outer, inner, row_len), rows).expect("sized for the view");
        Ok(rows
            .permuted_axes([0, 2, 1])
            .into_shape_clone(&*view.shape)
            .expect("sized for the view"))
    }

    fn view(&self, name: &str) -> Option<&View> {
        Some(&self.views[self.views.binary_search_by(|view| (*view.name).cmp(name)).ok()?])
    }

    pub(crate) fn find(&self, name: &str) -> Result<&View> {
        let missing = || no_such_tensor(name, self.tensors().map(|(name, _)| name));
        self.view(name).ok_or_else(missing).in_file(self.checkpoint.path())
    }
}

fn restore(checkpoint: &Checkpoint) -> Result<(Config, Vec<View>)> {
    checkpoint.check_no_unmerged_adapter()?;
    checkpoint.check_settings_are_known()?;
    let stored = checkpoint.views();
    let mut model = Model::of(checkpoint, &stored)?;
    let views = model.restore_loadable(checkpoint, stored)?;
    let config = model.config()?;
    if !openai::is_described_by(config) {
        return Ok((config.clone(), Layout::DENSE.writable()?.arrange(&model, views, &|_| false)?));
    }
    let config = openai::restore_config(config);
    let views = openai::as_published(&config, openai::restore_names(&config, views)?)?;
    Ok((config, views))
}
