//! Decodes tokens greedily from a packed Llama, as an engine would: no allocation in its loop.
//!
//! ```text
//! microscale quantize HuggingFaceTB/SmolLM2-135M packed --layout native --set '*embed_tokens*=mxfp4'
//! cargo run --release --example decode_llama -- packed 128 [TOKEN...]
//! ```
//!
//! It takes and prints the ids of tokens, and knows no scaling of positions.

use std::error::Error;
use std::path::Path;
use std::time::Instant;

use microscale::ndarray::{Array1, Array2, ArrayRef1, ArrayRef2, ArrayViewMut2, Zip, s};
use microscale::{Batch, Checkpoint, MxTensor};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Sums that run side by side, so that the compiler vectorizes them. It divides a head's length.
const LANES: usize = 16;

#[derive(serde::Deserialize)]
struct Config {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    rms_norm_eps: f32,
    rope_theta: f32,
}

struct Layer {
    attention_norm: Array1<f32>,
    mlp_norm: Array1<f32>,
    q: MxTensor,
    k: MxTensor,
    v: MxTensor,
    o: MxTensor,
    gate: MxTensor,
    up: MxTensor,
    down: MxTensor,
    /// A row for each position.
    keys: Array2<f32>,
    values: Array2<f32>,
}

/// Each has one row.
struct Buffers {
    stream: Array2<f32>,
    hidden: Array2<f32>,
    queries: Array2<f32>,
    gate: Array2<f32>,
    up: Array2<f32>,
    logits: Array2<f32>,
    scores: Vec<f32>,
    batch: Batch,
}

struct Llama {
    config: Config,
    embedding: MxTensor,
    layers: Vec<Layer>,
    norm: Array1<f32>,
    head: MxTensor,
    /// For each position, the sine and cosine of each pair of a head.
    turns: Array2<(f32, f32)>,
}

impl Llama {
    fn open(folder: &Path, positions: usize) -> Result<Self> {
        let checkpoint = Checkpoint::open(folder)?;
        let config: Config = serde_json::from_slice(&std::fs::read(folder.join("config.json"))?)?;
        let vector =
            |name: &str| -> Result<_> { Ok(checkpoint.array(name)?.into_dimensionality()?) };
        let layer = |index| -> Result<_> {
            let name = |part| format!("model.layers.{index}.{part}.weight");
            let packed = |part| checkpoint.tensor(&name(part));
            let k = packed("self_attn.k_proj")?;
            Ok(Layer {
                attention_norm: vector(&name("input_layernorm"))?,
                mlp_norm: vector(&name("post_attention_layernorm"))?,
                keys: Array2::zeros((positions, k.shape()[0])),
                values: Array2::zeros((positions, k.shape()[0])),
                q: packed("self_attn.q_proj")?,
                k,
                v: packed("self_attn.v_proj")?,
                o: packed("self_attn.o_proj")?,
                gate: packed("mlp.gate_proj")?,
                up: packed("mlp.up_proj")?,
                down: packed("mlp.down_proj")?,
            })
        };
        let embedding = checkpoint.tensor("model.embed_tokens.weight")?;
        let is_tied = checkpoint.info("lm_head.weight").is_err();
        let pairs = config.hidden_size / config.num_attention_heads / 2;
        if !(2 * pairs).is_multiple_of(LANES) {
            return Err(format!("heads must be a multiple of {LANES} long").into());
        }
        let turn = |(position, pair)| {
            (position as f32 / config.rope_theta.powf(pair as f32 / pairs as f32)).sin_cos()
        };
        Ok(Self {
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: vector("model.norm.weight")?,
            head: if is_tied { embedding.clone() } else { checkpoint.tensor("lm_head.weight")? },
            turns: Array2::from_shape_fn((positions, pairs), turn),
            embedding,
            config,
        })
    }

    fn buffers(&self) -> Buffers {
        let row = |len| Array2::zeros((1, len));
        let Config { hidden_size, intermediate_size, .. } = self.config;
        Buffers {
            stream: row(hidden_size),
            hidden: row(hidden_size),
            queries: row(hidden_size),
            gate: row(intermediate_size),
            up: row(intermediate_size),
            logits: row(self.head.shape()[0]),
            scores: Vec::with_capacity(self.turns.nrows() * self.config.num_attention_heads),
            batch: Batch::new(),
        }
    }

    /// The most likely token after `token`.
    fn step(&mut self, token: usize, position: usize, buffers: &mut Buffers) -> Result<usize> {
        let Buffers { stream, hidden, queries, gate, up, logits, scores, batch } = buffers;
        let epsilon = self.config.rms_norm_eps;
        let turns = self.turns.row(position);
        self.embedding.gather_into(&[token], stream)?;
        for layer in &mut self.layers {
            let entry = s![position..=position, ..];
            normalize(stream, &layer.attention_norm, epsilon, hidden);
            batch.assign_mxint8(hidden);
            layer.q.linear_into(batch, queries)?;
            layer.k.linear_into(batch, &mut layer.keys.slice_mut(entry))?;
            layer.v.linear_into(batch, &mut layer.values.slice_mut(entry))?;
            rotate(&mut queries.row_mut(0), &turns);
            rotate(&mut layer.keys.row_mut(position), &turns);
            let attended = hidden.as_slice_mut().expect("it is one row");
            layer.attend(flat(queries), position, 2 * turns.len(), scores, attended);
            batch.assign_mxint8(hidden);
            layer.o.linear_into(batch, hidden)?;
            *stream += &*hidden;

            normalize(stream, &layer.mlp_norm, epsilon, hidden);
            batch.assign_mxint8(hidden);
            layer.gate.linear_into(batch, gate)?;
            layer.up.linear_into(batch, up)?;
            up.zip_mut_with(gate, |up, gate| *up *= gate / (1.0 + (-gate).exp()));
            batch.assign_mxint8(up);
            layer.down.linear_into(batch, hidden)?;
            *stream += &*hidden;
        }
        normalize(stream, &self.norm, epsilon, hidden);
        batch.assign_mxint8(hidden);
        self.head.linear_into(batch, logits)?;
        let best = logits.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1));
        Ok(best.ok_or("the vocabulary is empty")?.0)
    }
}

impl Layer {
    /// Reads the cache once and in order, since the weights have pushed it out to memory.
    fn attend(
        &self,
        queries: &[f32],
        position: usize,
        head_len: usize,
        scores: &mut Vec<f32>,
        out: &mut [f32],
    ) {
        let (heads, width) = (queries.len() / head_len, self.keys.ncols());
        let group_len = queries.len() / width * head_len;
        let past = |cache| flat(cache).chunks_exact(width).take(position + 1);
        scores.clear();
        for keys in past(&self.keys) {
            for (key, group) in keys.chunks(head_len).zip(queries.chunks(group_len)) {
                scores.extend(
                    group.chunks(head_len).map(|query| dot(query, key) / (head_len as f32).sqrt()),
                );
            }
        }
        let mut weights =
            ArrayViewMut2::from_shape((position + 1, heads), scores).expect("each has a score");
        for mut head in weights.columns_mut() {
            let most = head.fold(f32::MIN, |most, &score| most.max(score));
            head.mapv_inplace(|score| (score - most).exp());
            head /= head.sum();
        }
        out.fill(0.0);
        for (values, weights) in past(&self.values).zip(scores.chunks(heads)) {
            let mut weights = weights.iter();
            for (value, group) in values.chunks(head_len).zip(out.chunks_mut(group_len)) {
                for (out, &weight) in group.chunks_mut(head_len).zip(&mut weights) {
                    out.iter_mut().zip(value).for_each(|(out, value)| *out += weight * value);
                }
            }
        }
    }
}

fn flat(matrix: &ArrayRef2<f32>) -> &[f32] {
    matrix.as_slice().expect("its rows follow each other")
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; LANES];
    for (a, b) in a.as_chunks::<LANES>().0.iter().zip(b.as_chunks::<LANES>().0) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    let fours = sums.as_chunks::<4>().0;
    let [a, b, c, d] = std::array::from_fn(|lane| {
        (fours[0][lane] + fours[1][lane]) + (fours[2][lane] + fours[3][lane])
    });
    (a + c) + (b + d)
}

fn normalize(x: &ArrayRef2<f32>, weights: &ArrayRef1<f32>, epsilon: f32, out: &mut ArrayRef2<f32>) {
    let x = x.row(0);
    let size = (x.dot(&x) / x.len() as f32 + epsilon).sqrt();
    Zip::from(out.row_mut(0))
        .and(x)
        .and(weights)
        .for_each(|out, x, weight| *out = x / size * weight);
}

fn rotate(heads: &mut ArrayRef1<f32>, turns: &ArrayRef1<(f32, f32)>) {
    for mut head in heads.exact_chunks_mut(2 * turns.len()) {
        for (first, &(sin, cos)) in turns.iter().enumerate() {
            let second = first + turns.len();
            (head[first], head[second]) =
                (head[first] * cos - head[second] * sin, head[second] * cos + head[first] * sin);
        }
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let folder = arguments.next().ok_or("usage: decode_llama FOLDER [COUNT] [TOKEN...]")?;
    let count: usize = arguments.next().map_or(Ok(128), |count| count.parse())?;
    let mut tokens =
        arguments.map(|token| token.parse()).collect::<std::result::Result<Vec<_>, _>>()?;
    if tokens.is_empty() {
        tokens.push(1);
    }
    let positions = tokens.len() + count - 1;
    tokens.reserve(count);
    let mut llama = Llama::open(Path::new(&folder), positions)?;
    let mut buffers = llama.buffers();

    let start = Instant::now();
    for position in 0..positions {
        let next = llama.step(tokens[position], position, &mut buffers)?;
        if position + 1 == tokens.len() {
            tokens.push(next);
        }
    }

    println!("{tokens:?}\n{:.1} tokens a second", positions as f64 / start.elapsed().as_secs_f64());
    Ok(())
}
