layout: mistral
