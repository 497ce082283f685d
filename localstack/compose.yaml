# A LocalStack to try segue against: docker compose -f localstack/compose.yaml up --wait
services:
  localstack:
    # Images after 4.14.0 need an account's token. Keep in step with requirements.in.
    image: localstack/localstack:4.13.1
    ports:
      # LocalStack checks no credentials, so keep it off the network.
      - "127.0.0.1:4566:4566"
    environment:
      SERVICES: s3,sts
      EAGER_SERVICE_LOADING: "1"
      DISABLE_EVENTS: "1"
      SKIP_SSL_CERT_DOWNLOAD: "1"
