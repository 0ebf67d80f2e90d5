//! llama.cpp's importance matrix (imatrix): the mean square of each input channel of each weight, on
//! some text. It is the diagonal of GPTQ's Hessian.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::plan::Plan;
use super::report::summary::first_and_more;
use super::task::{Action, Task};
use crate::checkpoint::Layout;
use crate::checkpoint::decode::scalars::read_plain;
use crate::checkpoint::layout::gguf::predicting_layers;
use crate::container::{InputFile, StoredTensor, gguf};
use crate::encoding::method::importances;
use crate::error::{Locate, Result, ensure, error};
use crate::family::{View, kind_of, layer_of};
use crate::region::Region;
use crate::warning::{Warning, warning};

/// The file that `llama-imatrix` writes, for [`Recipe::importance_matrix`](crate::Recipe::importance_matrix).
#[derive(Clone)]
#[doc(alias = "imatrix")]
pub struct ImportanceMatrix {
    path: PathBuf,
    /// By the weight's name in a GGUF, a sum of squares for each input channel of each expert.
    squares: Arc<BTreeMap<String, Vec<f32>>>,
}

impl ImportanceMatrix {
    /// Reads a matrix in the GGUF form, or in the older `.dat` form.
    ///
    /// # Errors
    ///
    /// If the file is neither, or has a value that is negative or not finite.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let squares = read_squares(path).in_file(path)?;
        for (name, squares) in &squares {
            if !squares.iter().all(|square| (0.0..f32::INFINITY).contains(square)) {
                let fault =
                    error!(NonFinite, "has an importance that is negative, NaN or infinite");
                return Err(fault).in_tensor(name).in_file(path);
            }
        }
        Ok(Self { path: path.into(), squares: squares.into() })
    }

    /// Checks that the matrix was made for a plan's model. Warns of the kinds of weight that it
    /// lacks in every layer, as it does those that llama.cpp does not multiply by.
    pub(super) fn check(&self, plan: &Plan<'_>) -> Result<Option<Warning>> {
        ensure!(
            plan.summary.layout == Layout::GGUF,
            Unsupported,
            "an importance matrix needs a GGUF as the output"
        );
        let calibrates = plan.recipe.as_ref().is_some_and(|recipe| recipe.calibrates());
        ensure!(
            !calibrates,
            InvalidArgument,
            "calibration needs no importance matrix; give one or the other"
        );
        let fault = |name: &str, cause: String| {
            let fault = error!(Shape, "{cause}, so this importance matrix is another model's");
            Err(fault).in_tensor(name).in_file(&self.path)
        };
        let views: BTreeMap<_, _> =
            plan.tasks.iter().map(|task| (&*task.view.name, &task.view)).collect();
        for (name, squares) in &*self.squares {
            let Some(view) = with_same_input(name).find_map(|name| views.get(&*name)) else {
                return fault(name, "is not in the model".into());
            };
            let needed = view.matrices() * view.geometry().row_len;
            if squares.len() != needed {
                return fault(
                    name,
                    format!("has {} importances for {needed} inputs", squares.len()),
                );
            }
        }
        let kinds: HashSet<_> = self.squares.keys().map(|name| kind_of(name)).collect();
        let layers = predicting_layers(&plan.output.manifest.model);
        let is_missed = |Task { view, action, .. }: &&Task| {
            matches!(action, Action::Quantize(_))
                && layer_of(&view.name).is_some_and(|layer| layer < layers)
                && self.squares_of(&view.name).is_none()
        };
        let missed = plan.tasks.iter().filter(is_missed).map(|task| &*task.view.name);
        if let Some(name) = missed.clone().find(|name| kinds.contains(&kind_of(name))) {
            return fault(name, "has no importances, though other layers do".into());
        }
        Ok(first_and_more(missed).map(|names| {
            warning!(NotCalibrated, "the importance matrix leaves {names} to plain rounding")
        }))
    }

    fn squares_of(&self, name: &str) -> Option<&[f32]> {
        with_same_input(name).find_map(|name| self.squares.get(&name)).map(|squares| &squares[..])
    }

    /// The importance of each value of a region of an output tensor, with a mean near 1 in each row.
    pub(super) fn of(&self, view: &View, region: &Region) -> Option<Vec<f32>> {
        let squares = self.squares_of(&view.name)?;
        let geometry = view.geometry();
        let matrix_rows = geometry.rows() / view.matrices();
        let mut all = Vec::with_capacity(region.len());
        for row in region.rows.clone() {
            if row > region.rows.start && row % matrix_rows != 0 {
                all.extend_from_within(all.len() - region.columns.len()..);
                continue;
            }
            let squares = &squares[row / matrix_rows * geometry.row_len..][..geometry.row_len];
            all.extend(&importances(squares)[region.columns.clone()]);
        }
        Some(all)
    }
}

/// Shows a hash of the values, by which a resumed run knows the same matrix.
impl fmt::Debug for ImportanceMatrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut hasher = DefaultHasher::new();
        for (name, squares) in &*self.squares {
            (name, bytemuck::cast_slice::<_, u32>(squares)).hash(&mut hasher);
        }
        write!(f, "ImportanceMatrix({:x})", hasher.finish())
    }
}

fn read_squares(path: &Path) -> Result<BTreeMap<String, Vec<f32>>> {
    let file = Arc::new(InputFile::open(path)?);
    let wrong_file = || error!(InvalidFile, "is not an importance matrix of llama-imatrix's");
    let mut magic = [0; 4];
    file.read_at(0, &mut magic).map_err(|_| wrong_file())?;
    let squares = match &magic {
        b"GGUF" => {
            gguf::read(&file)?.tensors.iter().filter_map(read_sums).collect::<Result<_>>()?
        }
        _ => read_dat(&mut file.reader()?).unwrap_or_default(),
    };
    if squares.is_empty() { Err(wrong_file()) } else { Ok(squares) }
}

/// Each weight's `counts` are not read, since only the ratios within one matrix matter.
fn read_sums(stored: &StoredTensor) -> Option<Result<(String, Vec<f32>)>> {
    let name = stored.part.name.strip_suffix(".in_sum2")?;
    let mut squares = vec![0.0; stored.part.len()];
    Some(read_plain(stored, 0, &mut squares).map(|()| (name.to_owned(), squares)))
}

/// The older form: a count of entries, each with a name, a count of calls, and its values.
fn read_dat(file: &mut impl Read) -> Option<BTreeMap<String, Vec<f32>>> {
    let mut bytes = |len: u64| {
        let mut bytes = Vec::new();
        file.take(len).read_to_end(&mut bytes).ok()?;
        (bytes.len() as u64 == len).then_some(bytes)
    };
    let number = |bytes: Vec<u8>| u64::from(bytemuck::pod_read_unaligned::<u32>(&bytes));
    let mut squares = BTreeMap::new();
    for _ in 0..number(bytes(4)?) {
        let name_len = Some(number(bytes(4)?)).filter(|len| (1..=256).contains(len))?;
        let name = String::from_utf8(bytes(name_len)?).ok()?;
        bytes(4)?;
        let len = number(bytes(4)?);
        squares.insert(name, bytemuck::pod_collect_to_vec(&bytes(4 * len)?));
    }
    Some(squares)
}

/// A name, and those of Qwen3.5's tensors that read the same input: a file has them fused or apart.
fn with_same_input(name: &str) -> impl Iterator<Item = String> {
    const ALIKE: [&str; 6] = [
        ".attn_qkv_gate.",
        ".attn_qkv.",
        ".attn_gate.",
        ".ssm_beta_alpha.",
        ".ssm_beta.",
        ".ssm_alpha.",
    ];
    let own = ALIKE.into_iter().find(|module| name.contains(module));
    let others = own.into_iter().flat_map(move |own| ALIKE.map(|other| name.replace(own, other)));
    [name.to_owned()].into_iter().chain(others)
}
