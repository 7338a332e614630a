//! Where checkpoints and output go, also when the user leaves one out.

use anyhow::Result;
use tempfile::TempDir;
use tidelog::Location;

pub struct Locations {
    pub checkpoints: Location,
    pub output: Location,
    /// Holds both if neither was given.
    pub temporary: Option<TempDir>,
}

impl Locations {
    /// Each goes inside the other by default, since exactly-once needs them to last equally long.
    pub fn from_args(checkpoints: Option<Location>, output: Option<Location>) -> Option<Self> {
        let Some(checkpoints) = checkpoints else { return output.map(Self::inside) };
        let output = output.unwrap_or_else(|| checkpoints.join("output"));
        Some(Self { checkpoints, output, temporary: None })
    }

    pub fn create_temporary() -> Result<Self> {
        let directory = crate::args::create_temporary_directory("tidelog-run-")?;
        let locations = Self::inside(directory.path().into());
        Ok(Self { temporary: Some(directory), ..locations })
    }

    fn inside(output: Location) -> Self {
        Self { checkpoints: output.join("_checkpoints"), output, temporary: None }
    }
}
