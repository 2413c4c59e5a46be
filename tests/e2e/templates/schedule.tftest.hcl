mock_provider "google" {}

override_resource {
  target = google_service_account.launch
  values = {
    email  = "launch@test-project.iam.gserviceaccount.com"
    member = "serviceAccount:launch@test-project.iam.gserviceaccount.com"
  }
}

override_resource {
  target = google_service_account.worker
  values = {
    email  = "worker@test-project.iam.gserviceaccount.com"
    member = "serviceAccount:worker@test-project.iam.gserviceaccount.com"
    name   = "projects/test-project/serviceAccounts/worker@test-project.iam.gserviceaccount.com"
  }
}

variables {
  project     = "test-project"
  region      = "us-central1"
  repository  = "images"
  folder      = "gs://jobs/templates/"
  sources     = ["gs://logs/a,b", "gs://logs/\"c\"", "gs://more"]
  destination = "gs://data/steps"
  parameters  = { min_age = "10m", max_rows_per_file = 1000 }
}

run "applied" {}
