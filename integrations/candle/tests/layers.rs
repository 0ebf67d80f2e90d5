//! The packed layers, against candle's own on the decoded weights.

use std::error::Error;

use candle_core::{DType, Device, Module, Tensor, Var};
use microscale::ndarray::{ArrayD, Axis};
use microscale::{Checkpoint, Format, Layout, MxTensor, Plan, Quantizer, Recipe, Target};
use microscale_candle::{Embedding, Experts, Inputs, Linear, Weights};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn array(shape: &[usize]) -> ArrayD<f32> {
    let mut count = shape.iter().sum::<usize>() as f32;
    ArrayD::from_shape_simple_fn(shape, || {
        count += 1.0;
        (count * 0.7 + count.sqrt()).sin()
    })
}

fn tensor(values: &ArrayD<f32>) -> Tensor {
    Tensor::from_vec(values.iter().copied().collect(), values.shape(), &Device::Cpu).unwrap()
}

fn packed(format: Format, shape: &[usize], axis: usize) -> (MxTensor, Tensor) {
    let packed = Quantizer::new(format).block_axis(Axis(axis)).quantize(&array(shape)).unwrap();
    let dense = tensor(&packed.dequantize());
    (packed, dense)
}

#[track_caller]
fn assert_near(found: &Tensor, expected: &Tensor, tolerance: f32) {
    let size = |x: Tensor| x.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    assert_eq!(found.dims(), expected.dims());
    let gap = size((found.to_dtype(DType::F32).unwrap() - expected).unwrap()).unwrap();
    assert!(gap <= tolerance * size(expected.clone()).unwrap(), "{found}\n{expected}");
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: candle_core::Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn a_linear_layer_takes_every_format_type_and_stride() -> Result {
    let bias = tensor(&array(&[21]));
    let whole = tensor(&array(&[4, 70, 2])).narrow(0, 1, 3)?.transpose(1, 2)?;
    for &format in Format::ALL {
        let (weight, dense) = packed(format, &[21, 70], 1);
        let reference = candle_nn::Linear::new(dense, Some(bias.clone()));
        let layer = Linear::new(weight.transposed()?, Some(bias.clone()))?;
        for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 1e-3), (DType::BF16, 5e-3)] {
            let strided = whole.to_dtype(dtype)?;
            for x in [strided.contiguous()?.narrow(0, 1, 2)?, strided] {
                let (y, expected) = (
                    layer.forward(&x)?,
                    reference.forward(&x.to_dtype(DType::F32)?.contiguous()?)?,
                );
                assert_eq!(y.dtype(), dtype);
                assert_near(&y, &expected, tolerance);
            }
        }
        let x = array(&[5, 70]);
        let rounded = Quantizer::new(Format::MXINT8).quantize(&x)?.dequantize();
        let layer = layer.inputs(Inputs::Mxint8);
        assert_near(&layer.forward(&tensor(&x))?, &reference.forward(&tensor(&rounded))?, 1e-5);
        assert_eq!(layer.forward(&tensor(&array(&[70])))?.dims(), [21]);
        assert_eq!(layer.forward(&tensor(&array(&[0, 70])))?.dims(), [0, 21]);
    }
    Ok(())
}

#[test]
fn gradients_reach_the_input_and_the_bias() -> Result {
    let (weight, dense) = packed(Format::MXFP4, &[21, 70], 1);
    let (x, bias) =
        (Var::from_tensor(&tensor(&array(&[3, 70])))?, Var::from_tensor(&tensor(&array(&[21])))?);
    let gradients = |layer: &dyn Module| layer.forward(&x)?.sqr()?.sum_all()?.backward();
    let found = gradients(&Linear::new(weight, Some(bias.as_tensor().clone()))?)?;
    let expected = gradients(&candle_nn::Linear::new(dense, Some(bias.as_tensor().clone())))?;
    for variable in [&x, &bias] {
        assert_near(found.get(variable).unwrap(), expected.get(variable).unwrap(), 1e-5);
    }
    Ok(())
}

#[test]
fn an_embedding_gives_its_rows_and_serves_as_a_head() -> Result {
    let (table, dense) = packed(Format::MXFP4, &[9, 40], 1);
    let (embedding, ids) =
        (Embedding::new(table, DType::BF16)?, Tensor::new(&[[8_i64, 0], [3, 8]], &Device::Cpu)?);
    let rows = candle_nn::Embedding::new(dense.clone(), 40).forward(&ids)?;
    assert_eq!(embedding.forward(&ids)?.dtype(), DType::BF16);
    assert_near(&embedding.forward(&ids)?, &rows, 0.0);
    assert_near(&embedding.tied_head().forward(&rows)?, &rows.broadcast_matmul(&dense.t()?)?, 1e-5);
    Ok(())
}

#[test]
fn each_choice_meets_its_own_expert() -> Result {
    let (stack, dense) = packed(Format::NVFP4, &[4, 48, 10], 1);
    let bias = tensor(&array(&[4, 10]));
    let experts = Experts::new(stack, Some(bias.clone()))?;
    let ids = Tensor::new(&[[3_u32, 0], [1, 3], [0, 0]], &Device::Cpu)?;
    let chosen = |all: &Tensor| all.index_select(&ids.flatten_all()?, 0);
    for shape in [&[3, 48][..], &[3, 1, 48], &[3, 2, 48]] {
        let x = tensor(&array(shape));
        let rows = x.reshape((3, (), 48))?.broadcast_as((3, 2, 48))?.reshape((6, 1, 48))?;
        let expected = (rows.matmul(&chosen(&dense)?)?.squeeze(1)? + chosen(&bias)?)?;
        assert_near(&experts.forward(&x, &ids)?, &expected.reshape((3, 2, 10))?, 1e-5);
    }
    Ok(())
}

#[test]
fn every_layout_gives_the_layers_of_its_decoded_weights() -> Result {
    let cases = [
        ("llama", Layout::GGUF, "self_attn.q_proj"),
        ("llama", Layout::MLX, "mlp.down_proj"),
        ("qwen2", Layout::COMPRESSED_TENSORS, "self_attn.k_proj"),
        ("mixtral", Layout::MLX, "block_sparse_moe.experts.*.w1"),
        ("granitemoe", Layout::NATIVE, "block_sparse_moe.input_linear"),
        ("gpt_oss", Layout::GPT_OSS, "mlp.experts.gate_up_proj"),
        ("gpt_oss", Layout::GPT_OSS, "mlp.experts.down_proj"),
    ];
    for (family, layout, part) in cases {
        let folder = tempfile::tempdir()?;
        let [out, native, dense] =
            [if layout == Layout::GGUF { "out.gguf" } else { "out" }, "native", "dense"]
                .map(|name| folder.path().join(name));
        let source = Checkpoint::open(format!("../../fixtures/models/{family}"))?;
        for (path, layout) in [(&out, layout), (&native, Layout::NATIVE)] {
            Plan::quantize(&source, Target::new(path).layout(layout), Recipe::new(Format::MXFP4))?
                .run()?;
        }
        Plan::dequantize(&Checkpoint::open(&native)?, &dense, None)?.run()?;

        let module = format!("model.layers.1.{part}");
        let stored = Checkpoint::open(&dense)?;
        let read = |suffix: &str| {
            stored
                .array(&format!("{}{suffix}", module.replace('*', "2")))
                .ok()
                .map(|values| tensor(&values))
        };
        let expert = |all: Tensor, rank| if all.rank() > rank { all.get(2) } else { Ok(all) };
        let weight = match read(".weight") {
            Some(weight) => expert(weight, 2)?,
            None => expert(read("").unwrap(), 2)?.t()?,
        };
        let bias = read(".bias").or(read("_bias")).map(|bias| expert(bias, 1)).transpose()?;
        let x = tensor(&array(&[3, weight.dim(1)?]));
        let expected = candle_nn::Linear::new(weight, bias).forward(&x)?;
        for (path, is_packed) in [(&out, true), (&dense, false)] {
            let weights = Weights::open(path, DType::F32)?;
            let layer = match part.contains("experts") || part.contains("moe") {
                true => weights.experts(&module)?.layers()[2].clone(),
                false => weights.linear(&module)?,
            };
            assert_eq!(layer.packed().is_some(), is_packed, "{family} {layout}");
            assert_near(&layer.forward(&x)?, &expected, 1e-5);
        }
    }
    Ok(())
}

#[test]
fn what_does_not_fit_is_an_error_that_says_why() -> Result {
    let (weight, stack) =
        (packed(Format::MXFP4, &[5, 32], 1).0, packed(Format::MXFP4, &[2, 5, 32], 2).0);
    let x = tensor(&array(&[1, 32]));
    assert_fails(Linear::new(stack.clone(), None), "must be a matrix");
    assert_fails(Linear::new(weight.clone(), Some(tensor(&array(&[1])))), "5 outputs");
    assert_fails(Linear::new(weight.clone(), None)?.forward(&x.t()?), "32 inputs");
    assert_fails(Linear::new(weight.clone(), None)?.forward(&x.to_dtype(DType::F64)?), "not f64");
    assert_fails(Embedding::new(weight.transposed()?, DType::F32), "axis 1");
    let ids = Tensor::new(&[[-1_i64]], &Device::Cpu)?;
    assert_fails(Embedding::new(weight, DType::F32)?.forward(&ids), "no token -1 among 5");
    let experts = Experts::new(stack.clone(), None)?;
    assert_fails(experts.forward(&x, &ids), "no expert -1 among 2");
    assert_fails(experts.forward(&x, &ids.get(0)?), "ids must be [tokens, k]");
    assert_fails(experts.forward(&x.narrow(1, 0, 31)?, &ids), "or [1, 1, 32], not [1, 31]");
    assert_fails(Embedding::new(stack.index_outer(0)?, DType::U8), "not u8");

    let weights = Weights::open("../../fixtures/models/llama", DType::F32)?;
    assert_fails(weights.linear("model.norm"), "is not a layer's weight");
    assert_fails(weights.experts("model.layers.0.mlp.up_proj"), "is not a stack");
    assert_fails(weights.experts("model.*.up"), "model.0.up.weight");
    Ok(())
}

#[test]
fn a_missing_expert_is_named() -> Result {
    let (source, folder) = ("../../fixtures/models/mixtral", tempfile::tempdir()?);
    let mut tensors =
        candle_core::safetensors::load(format!("{source}/model.safetensors"), &Device::Cpu)?;
    let name = "model.layers.0.block_sparse_moe.experts.*.w2";
    let missing = format!("{}.weight", name.replace('*', "1"));
    tensors.remove(&missing);
    candle_core::safetensors::save(&tensors, folder.path().join("model.safetensors"))?;
    std::fs::copy(format!("{source}/config.json"), folder.path().join("config.json"))?;
    assert_fails(Weights::open(folder.path(), DType::F32)?.experts(name), &missing);
    Ok(())
}
