//! Compiles CUDA source for Hopper. It needs the NVRTC library and no GPU.

use std::ffi::{CStr, CString, c_char};
use std::ptr::null_mut;

use baton_model::{Error, Result};
use cudarc::nvrtc::{result, sys};

pub const COMPILER_OPTIONS: [&str; 3] = ["-arch=sm_90a", "-std=c++20", "-default-device"];

/// NVRTC's version, if it is there and recent enough.
pub fn compiler_version() -> Result<(i32, i32)> {
    let remedy = "install CUDA 13's libnvrtc.so.13 and put its folder on LD_LIBRARY_PATH";
    // SAFETY: loading NVIDIA's library runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::Device(format!("the NVRTC library was not found: {remedy}")));
    }
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the pointers are to live integers.
    unsafe { sys::nvrtcVersion(&mut major, &mut minor) };
    if major < 13 {
        return Err(Error::Device(format!("NVRTC {major}.{minor} is too old: {remedy}")));
    }
    Ok((major, minor))
}

/// The cubin of `source`, which may include the named `headers`.
pub fn compile(name: &str, source: &str, headers: &[(&str, &str)]) -> Result<Vec<u8>> {
    let c_string = |text: &str| CString::new(text).expect("kernel sources hold no NUL");
    let pointers = |all: &[CString]| all.iter().map(|text| text.as_ptr()).collect::<Vec<_>>();
    let (names, texts): (Vec<_>, Vec<_>) =
        headers.iter().map(|(name, text)| (c_string(name), c_string(text))).unzip();
    let failed = |cause: String| Error::Device(format!("NVRTC could not compile {name}: {cause}"));
    let mut program = null_mut();
    // SAFETY: every string outlives its call, each buffer has the size that NVRTC gave for it, and
    // the program is destroyed once, after its last use.
    unsafe {
        let (source, name) = (c_string(source), c"module");
        let (count, texts, names) = (headers.len() as i32, pointers(&texts), pointers(&names));
        sys::nvrtcCreateProgram(
            &mut program,
            source.as_ptr(),
            name.as_ptr(),
            count,
            texts.as_ptr(),
            names.as_ptr(),
        )
        .result()
        .map_err(|error| failed(error.to_string()))?;
        let cubin = result::compile_program(program, &COMPILER_OPTIONS).and_then(|()| {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast::<c_char>()).result()?;
            Ok(cubin)
        });
        let cubin = cubin.map_err(|error| match result::get_program_log(program) {
            Ok(log) => failed(CStr::from_ptr(log.as_ptr()).to_string_lossy().into_owned()),
            Err(_) => failed(error.to_string()),
        });
        let _ = result::destroy_program(program);
        cubin
    }
}
