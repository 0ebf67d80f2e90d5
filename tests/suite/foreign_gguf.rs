//! GGUFs in forms that llama.cpp or ComfyUI runs, and that we do not write.

use std::fs;

use microscale::ndarray::{ArrayD, Axis, concatenate};
use microscale::{Checkpoint, DenseType, Plan, Result};

use crate::gguf::{count, key, text};
use crate::support::*;

type Arrays = Vec<(String, ArrayD<f32>)>;

/// A file of `(name, shape, type, bytes)`.
pub fn gguf_of(
    scene: &Scene,
    keys: &[Vec<u8>],
    tensors: &[(&str, &[usize], u32, Vec<u8>)],
) -> Checkpoint {
    let mut file = [
        &b"GGUF\x03\0\0\0"[..],
        &tensors.len().to_le_bytes(),
        &keys.len().to_le_bytes(),
        &keys.concat(),
    ]
    .concat();
    let mut data = Vec::new();
    for (name, shape, ty, bytes) in tensors {
        file.extend(text(name).into_iter().chain((shape.len() as u32).to_le_bytes()));
        file.extend(shape.iter().rev().flat_map(|len| len.to_le_bytes()));
        file.extend(ty.to_le_bytes().into_iter().chain(data.len().to_le_bytes()));
        data.extend(bytes);
        data.resize(data.len().next_multiple_of(32), 0);
    }
    file.resize(file.len().next_multiple_of(32), 0);
    let path = scene.path("foreign.gguf");
    fs::write(&path, [file, data].concat()).unwrap();
    Checkpoint::open(path).unwrap()
}

pub fn bytes_of<'a>(values: impl IntoIterator<Item = &'a f32>) -> Vec<u8> {
    values.into_iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn arrays_of(checkpoint: &Checkpoint) -> Arrays {
    let array = |name: String| (name.clone(), checkpoint.array(&name).unwrap());
    names_of(checkpoint).into_iter().map(array).collect()
}

/// The fixture's Llama under transformers' names, from a GGUF with changes.
fn restored(more_keys: &[Vec<u8>], change: impl Fn(&mut Arrays)) -> Result<Arrays> {
    let scene = Scene::copy_of(LLAMA);
    Plan::dequantize(&scene.open()?, scene.path("dense.gguf"), None)?.run()?;
    let mut arrays = arrays_of(&Checkpoint::open(scene.path("dense.gguf"))?);
    change(&mut arrays);
    let sizes = [
        ("block_count", 2),
        ("context_length", 512),
        ("embedding_length", 64),
        ("feed_forward_length", 64),
        ("attention.head_count", 4),
        ("attention.head_count_kv", 2),
    ];
    let mut keys = sizes.map(|(name, size)| count(&format!("llama.{name}"), size)).to_vec();
    keys.push(key("general.architecture", 8, &text("llama")));
    keys.extend_from_slice(more_keys);
    let tensors: Vec<_> =
        arrays.iter().map(|(name, entry)| (&**name, entry.shape(), 0, bytes_of(entry))).collect();
    Plan::dequantize_to_transformers(
        &gguf_of(&scene, &keys, &tensors),
        &scene.out,
        Some(DenseType::F32),
    )?
    .run()?;
    Ok(arrays_of(&scene.output()))
}

#[test]
fn fused_attention_and_scaled_weights_are_the_same_model() {
    let found = restored(&[], |arrays| {
        let mut take = |module: &str| {
            let name = format!("blk.0.{module}.weight");
            arrays.extract_if(.., |(entry, _)| *entry == name).next().unwrap().1
        };
        let [q, k, v, down] = ["attn_q", "attn_k", "attn_v", "ffn_down"].map(&mut take);
        let fused = concatenate(Axis(0), &[q.view(), k.view(), v.view()]).unwrap();
        arrays.push(("blk.0.attn_qkv.weight".into(), fused));
        arrays.push(("blk.0.ffn_down.weight".into(), down * 8.0));
        arrays.push(("blk.0.ffn_down.scale".into(), ArrayD::from_elem(vec![1], 0.125)));
    });
    assert!(found.unwrap() == arrays_of(&Checkpoint::open(LLAMA).unwrap()));
}

#[test]
fn a_key_that_transformers_cannot_follow_is_refused() {
    for name in ["prism.hadamard.version", "llama.a_later_idea", "llama.rope.dimension_count"] {
        assert_fails(restored(&[count(name, 8)], |_| ()), &[name.trim_start_matches("llama.")]);
    }
    assert!(
        restored(&[count("llama.a_later_idea", 0), count("publisher.note", 8)], |_| ()).is_ok()
    );
}

#[test]
fn each_expert_in_fp8_has_its_own_scale() {
    let scene = Scene::empty();
    let file = gguf_of(
        &scene,
        &[],
        &[
            ("blk.0.ffn_up_exps.weight", &[2, 1, 2], 43, vec![0x38; 4]),
            ("blk.0.ffn_up_exps.scale", &[2], 0, bytes_of(&[2.0, 3.0])),
            ("ternary.weight", &[1, 64], 42, vec![0; 18]),
        ],
    );
    assert_eq!(
        file.array("blk.0.ffn_up_exps.weight").unwrap().as_slice().unwrap(),
        [2.0, 2.0, 3.0, 3.0]
    );
    assert_fails(file.array("ternary.weight"), &["Q2_0"]);
}

#[test]
fn a_denoisers_tensor_has_the_shape_of_its_key() {
    let shape = |name: &str, rows: i32, columns: i32| {
        let list = [
            &5_u32.to_le_bytes()[..],
            &2_u64.to_le_bytes(),
            &rows.to_le_bytes(),
            &columns.to_le_bytes(),
        ];
        key(&format!("comfy.gguf.orig_shape.{name}"), 9, &list.concat())
    };
    let keys = [shape("plain", 64, 4), shape("whole", 4, 64), shape("cut", 64, 4)];
    let blocks = |name| (name, &[1, 256][..], 8, vec![0; 8 * 34]);
    let scene = Scene::empty();
    let file = gguf_of(
        &scene,
        &keys,
        &[("plain", &[1, 256], 0, vec![0; 1024]), blocks("whole"), blocks("cut")],
    );
    assert_eq!(file.array("plain").unwrap().shape(), [64, 4]);
    assert_eq!(file.array("whole").unwrap().shape(), [4, 64]);
    assert_fails(file.array("cut"), &["orig_shape"]);
    assert!(file.metadata().is_empty());
}
