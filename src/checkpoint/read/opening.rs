//! Opening a single model: finds its weight files and configs, detects the layout, and builds the
//! [`Checkpoint`]. A diffusers pipeline does this once per component.

use std::path::Path;

use super::checkpoint::Checkpoint;
use crate::checkpoint::discover::file_kinds::loader_files;
use crate::checkpoint::discover::folder::WeightFiles;
use crate::checkpoint::discover::json::read_config;
use crate::checkpoint::discover::names::{MODELOPT_CONFIG_FILE, has_pickle_extension};
use crate::checkpoint::discover::paths::has_extension;
use crate::checkpoint::layout;
use crate::checkpoint::layout::{Assembled, LayoutHints};
use crate::container::{Mapper, Opener};
use crate::error::Result;
use crate::family::{CONFIG_FILE, Config};

/// The config files that say how weights are quantized: `config.json` and ModelOpt's.
#[derive(Default)]
struct Configs {
    main: Option<Config>,
    modelopt: Option<Config>,
}

impl Configs {
    fn in_folder(folder: &Path) -> Result<Self> {
        Ok(Self {
            main: read_config(&folder.join(CONFIG_FILE))?,
            modelopt: read_config(&folder.join(MODELOPT_CONFIG_FILE))?,
        })
    }

    /// The configs beside a single weight file, if it needs them: the file may be one shard of a
    /// quantized model's folder.
    fn beside(file: &Path, weights: &WeightFiles) -> Result<Self> {
        let main = read_config(&file.with_file_name(CONFIG_FILE)).ok().flatten();
        let is_declared = main.as_ref().is_some_and(|config| !config.quantization().is_null());
        let may_be_quantized =
            weights.tensors.values().any(|stored| !stored.part.dtype.is_dense_float());
        if !is_declared || !may_be_quantized {
            return Ok(Self::default());
        }
        Ok(Self { main, modelopt: read_config(&file.with_file_name(MODELOPT_CONFIG_FILE))? })
    }
}

impl Checkpoint {
    pub(super) fn open_model(path: &Path, mapper: Mapper<'_>) -> Result<Self> {
        let weights = weights_at(path, mapper)?;
        let is_gguf = weights.files.main.iter().any(|file| has_extension(file, "gguf"));
        let owns_config = path.is_dir() && !is_gguf;
        let configs =
            if owns_config { Configs::in_folder(path)? } else { Configs::beside(path, &weights)? };

        let WeightFiles { tensors, mut metadata, files, stamps } = weights;
        let hints = LayoutHints {
            config: &configs.main.clone().unwrap_or_default(),
            modelopt: configs.modelopt.as_ref(),
            metadata: &metadata,
            is_gguf,
        };
        let Assembled { layout, tensors, activations, unknown_settings } =
            layout::assemble(&hints, tensors)?;
        let is_from_mlx =
            layout.is_for_mlx() || metadata.get("format").is_some_and(|writer| writer == "mlx");
        metadata.retain(|key, text| !layout.owns_metadata(key, text));

        let mut model = Self {
            path: path.to_owned(),
            layout,
            tensors,
            components: Vec::new(),
            adapters: Vec::new(),
            config: configs.main.filter(|_| owns_config),
            metadata,
            is_from_mlx,
            files,
            stamps,
            activations,
            unknown_settings,
        };
        if model.files.main.iter().any(|file| has_pickle_extension(file)) {
            model.drop_tied_copies()?;
        }
        Ok(model)
    }
}

fn weights_at(path: &Path, mapper: Mapper<'_>) -> Result<WeightFiles> {
    if !path.is_dir() {
        return WeightFiles::from_file(path, &Opener::new(mapper));
    }
    let mut weights = WeightFiles::from_folder(path, &Opener::new(mapper))?;
    loader_files().for_each(|name| weights.stamps.add(&path.join(name)));
    Ok(weights)
}
