//! Clients for the clouds.

use super::Connection;
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub(super) enum Cloud {
    Aws,
    Gcp,
    Azure,
}

#[derive(Clone)]
pub(super) struct Bucket {
    pub cloud: Cloud,
    /// Without a path.
    pub url: String,
}

/// The three builders have the same methods and no common trait.
macro_rules! connect {
    ($feature:literal, $module:ident, $builder:ident, $key:ident, $url:expr, $has_timeout:expr) => {{
        #[cfg(feature = $feature)]
        let connection = {
            use object_store::$module::{$builder, $key};
            let mut builder = $builder::from_env().with_url($url).with_retry(few_retries());
            let key = $key::Client(object_store::ClientConfigKey::Timeout);
            let timeout = builder.get_config_value(&key).unwrap_or_default();
            let idle_timeout = humantime::parse_duration(&timeout)
                .map_err(|cause| Error::invalid(cause).context("the request timeout"))?;
            crate::options::check_duration("the request timeout", idle_timeout)?;
            if !$has_timeout {
                // Only `ClientOptions` can disable it, and setting those discards the environment's.
                builder = builder.with_config(key, "1year");
            }
            match builder.build() {
                Ok(store) => Ok(Connection { store: std::sync::Arc::new(store), idle_timeout }),
                Err(error) => Err(Error::invalid(super::failure::describe(&error))),
            }
        };
        #[cfg(not(feature = $feature))]
        let connection = {
            let _ = $has_timeout;
            Err(Error::invalid(format_args!("{} needs tidelog's cargo feature `{}`", $url, $feature)))
        };
        connection
    }};
}

impl Bucket {
    /// Makes a client for the whole bucket, configured by the environment.
    ///
    /// The timeout is 30 s, unless a variable such as `AWS_TIMEOUT` sets another. With
    /// `has_timeout` the client applies it to each whole request, body included.
    pub fn connect(&self, has_timeout: bool) -> Result<Connection> {
        let url = &self.url;
        match self.cloud {
            Cloud::Aws => {
                connect!("aws", aws, AmazonS3Builder, AmazonS3ConfigKey, url, has_timeout)
            }
            Cloud::Gcp => {
                connect!("gcp", gcp, GoogleCloudStorageBuilder, GoogleConfigKey, url, has_timeout)
            }
            Cloud::Azure => {
                connect!("azure", azure, MicrosoftAzureBuilder, AzureConfigKey, url, has_timeout)
            }
        }
    }
}

/// Enough to get past a stale pooled connection. Callers retry and hedge, and must hear of a
/// failure soon: the default hides one for three minutes.
#[cfg(any(feature = "aws", feature = "gcp", feature = "azure"))]
fn few_retries() -> object_store::RetryConfig {
    use std::time::Duration;

    let backoff = object_store::BackoffConfig {
        init_backoff: Duration::from_millis(20),
        ..Default::default()
    };
    object_store::RetryConfig { backoff, max_retries: 2, retry_timeout: Duration::from_secs(2) }
}
