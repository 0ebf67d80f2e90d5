//! File I/O under every format: positioned reads and writes, so that threads can share a file,
//! optional mmap, and checks for files that changed or are not weights (Git LFS pointers, HTML).

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;

use super::{Handle, HandleCache, Stamp};
use crate::error::{Error, Locate, Result, ensure, error};
use crate::tensor::Plane;

/// A function that memory-maps a file. Only a caller who vouches for the file can supply one.
pub(crate) type Mapper<'a> = Option<&'a dyn Fn(&File) -> io::Result<Mmap>>;

/// Opens the files of one checkpoint.
#[derive(Default)]
pub(crate) struct Opener<'a> {
    mapper: Mapper<'a>,
    handles: Arc<HandleCache>,
    #[cfg(feature = "pickle")]
    pub(super) recent: Arc<super::pickle::Recent>,
}

/// A file to read from. Its descriptor may be closed, and is then reopened on demand.
#[derive(Debug)]
pub(crate) struct InputFile {
    pub path: PathBuf,
    pub len: u64,
    /// The path for reopening, which still holds if the working directory changes.
    absolute: PathBuf,
    stamp: Stamp,
    handle: Handle,
    handles: Arc<HandleCache>,
    map: Option<Arc<Mmap>>,
    /// For a pickle, its tensors. Offsets then refer to these laid end to end, not to the file.
    #[cfg(feature = "pickle")]
    unpickled: Option<super::pickle::Tensors>,
}

impl<'a> Opener<'a> {
    pub fn new(mapper: Mapper<'a>) -> Self {
        Self { mapper, ..Self::default() }
    }

    pub fn open(&self, path: &Path) -> Result<Arc<InputFile>> {
        self.open_unshared(path).map(Arc::new)
    }

    #[cfg(feature = "pickle")]
    pub(super) fn unpickled(
        &self,
        path: &Path,
        tensors: super::pickle::Tensors,
    ) -> Result<Arc<InputFile>> {
        Ok(Arc::new(InputFile { map: None, unpickled: Some(tensors), ..self.open_unshared(path)? }))
    }

    fn open_unshared(&self, path: &Path) -> Result<InputFile> {
        let open = || {
            let handle = Handle::default();
            let file = self.handles.get(&handle, || open_regular(path))?;
            let metadata = file.metadata()?;
            let mapper = self.mapper.filter(|_| metadata.len() > 0);
            Ok::<_, Error>(InputFile {
                path: path.to_owned(),
                len: metadata.len(),
                absolute: std::path::absolute(path)?,
                stamp: Stamp::of(&metadata),
                handle,
                handles: self.handles.clone(),
                map: mapper.map(|map| map(&file)).transpose()?.map(Arc::new),
                #[cfg(feature = "pickle")]
                unpickled: None,
            })
        };
        open().in_file(path)
    }
}

fn open_regular(path: &Path) -> Result<File> {
    if let (Ok(target), false) = (fs::read_link(path), path.exists()) {
        let target = target.display();
        return Err(error!(NotFound, "is a dangling link to {target}; download it again"));
    }
    // Checked first, because opening a pipe would wait for ever.
    ensure!(fs::metadata(path)?.is_file(), InvalidFile, "is not a regular file");
    Ok(File::open(path)?)
}

impl InputFile {
    /// Opens a single file, without mmap or a shared pool of descriptors.
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        Opener::default().open(path)
    }

    fn file(&self) -> Result<Arc<File>> {
        let reopen = || {
            let file = open_regular(&self.absolute)?;
            Stamp::check(Some(self.stamp), Some(Stamp::of(&file.metadata()?))).map(|()| file)
        };
        self.handles.get(&self.handle, reopen).in_file(&self.path)
    }

    /// A sequential reader from the file's start, for a header whose length is not known
    /// beforehand.
    pub fn reader(&self) -> Result<impl Read> {
        let mut file = self.file()?;
        file.rewind()?;
        Ok(BufReader::new(file))
    }

    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let read = self.read_unchecked(offset, buffer);
        // An open file survives being replaced by a rename, but not being overwritten in place.
        let now = Stamp::of(&self.file()?.metadata().in_file(&self.path)?);
        self.stamp.check_contents(now).and(read).in_file(&self.path)
    }

    fn read_unchecked(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        #[cfg(feature = "pickle")]
        if let Some(tensors) = &self.unpickled {
            return tensors.read_at(offset, buffer);
        }
        Ok(read_at(&*self.file()?, offset, buffer)?)
    }

    pub(super) fn mapped(&self) -> Option<&[u8]> {
        self.map.as_ref().map(|map| &map[..])
    }

    pub(super) fn plane(&self, offset: u64, len: usize) -> Result<Plane> {
        if let Some(map) = &self.map {
            return Ok(Plane::foreign(map.clone()).slice(offset as usize..offset as usize + len));
        }
        let mut bytes = zeroed(len).in_file(&self.path)?;
        self.read_at(offset, &mut bytes)?;
        Ok(bytes.into())
    }

    /// Refuses a Git LFS pointer, which a clone without Git LFS has in place of a large file.
    pub fn check_is_not_a_pointer(&self) -> Result<()> {
        let mut start = vec![0; self.len.min(64) as usize];
        self.read_at(0, &mut start)?;
        ensure!(
            !start.starts_with(b"version https://git-lfs"),
            InvalidFile,
            "is a Git LFS pointer, not the file itself; run `git lfs pull`, or download it"
        );
        Ok(())
    }

    /// Refuses what often ends up in place of weights (an empty file, an LFS pointer, an HTML page,
    /// a zip archive), and says what to do about it.
    pub(super) fn check_is_not_wrong_file_type(&self) -> Result<()> {
        ensure!(self.len > 0, InvalidFile, "is empty; download it again");
        self.check_is_not_a_pointer()?;
        let mut start = vec![0; self.len.min(64) as usize];
        self.read_at(0, &mut start)?;
        // Both safetensors and GGUF have a zero among their first eight bytes.
        let text = if start.contains(&0) { &[] } else { start.trim_ascii_start() };
        let found = if text.starts_with(b"<") {
            "an HTML page, not the weights; download the file again, from its direct link"
        } else if start.starts_with(b"PK\x03\x04") && start.get(8) != Some(&b'{') {
            "a zip archive, probably a PyTorch pickle; give it the extension .pt"
        } else {
            return Ok(());
        };
        Err(error!(InvalidFile, "is {found}"))
    }
}

/// Allocates a zeroed buffer whose size comes from a file: too little memory is an error, not an
/// abort.
pub(crate) fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| error!(Io, "not enough memory for {len} values"))
}

#[cfg(unix)]
fn read_at(file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset)
}

#[cfg(unix)]
pub(crate) fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(windows)]
fn read_at(file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
    let mut done = 0;
    while done < buffer.len() {
        match std::os::windows::fs::FileExt::seek_read(
            file,
            &mut buffer[done..],
            offset + done as u64,
        )? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => done += read,
        }
    }
    Ok(())
}

#[cfg(windows)]
pub(crate) fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match std::os::windows::fs::FileExt::seek_write(file, &bytes[done..], offset + done as u64)?
        {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => done += written,
        }
    }
    Ok(())
}
